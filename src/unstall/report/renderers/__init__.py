"""Each draws any document, and sees to it that text from the job stays text."""
