from support.cli import unstall


def test_the_demo_tells_the_whole_story(tmp_path):
    done = unstall("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    story = [
        "accuracy",
        "Waiting",
        "Image.open(file)",
        "--set num_workers",
        "or unstall report .unstall/",
        "$ unstall try",
        "speed-up",
    ]
    places = [done.stdout.index(part) for part in story]
    assert places == sorted(places)
