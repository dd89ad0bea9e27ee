"""What `import unstall` offers."""
