"""A script that does all kinds of things to the files around it, and prints what it sees after each."""

import contextlib
import errno
import glob
import importlib
import io
import mmap
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path


def describe(path):
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path), os.path.exists(path), os.path.isfile(path) and Path(path).read_bytes()
    return stat.S_ISDIR(status.st_mode) or (status.st_size, oct(status.st_mode), Path(path).read_bytes()[:20])


def show():
    names = [os.path.join(folder, name) for folder, *kinds in os.walk(".") for kind in kinds for name in kind]
    print([(name, describe(name)) for name in sorted(names) if "__pycache__" not in name])


def write(path, mode="w", text="new"):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def edit_mapped():
    with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:2] = b"XX"


def add_row():
    with contextlib.closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("insert into runs values (2)")
    with contextlib.closing(sqlite3.connect("file:runs.db?mode=ro", uri=True)) as database:
        return database.execute("select * from runs").fetchall()


def work_inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    write("inside")
    write("../beside")
    seen = os.path.relpath(os.getcwd(), before), sorted(os.listdir())
    os.chdir(before)
    return seen


def save_through_temp():
    with tempfile.TemporaryDirectory() as folder:
        shutil.move(write(f"{folder}/model"), "c")


def in_another_process(method):
    process = multiprocessing.get_context(method).Process(target=write, args=("log", "a", method))
    process.start()
    process.join()


def with_descriptors():
    folder = os.open("kept", os.O_RDONLY)
    os.close(os.open("one", os.O_WRONLY | os.O_TRUNC, dir_fd=folder))
    os.rename("two", "three", src_dir_fd=folder, dst_dir_fd=folder)
    os.fchmod(os.open("three", os.O_RDONLY, dir_fd=folder), 0o600)
    return sorted(os.listdir(folder))


def unpack():
    with tarfile.open("all.tar", "w") as archive:
        archive.add("kept", "unpacked")
    shutil.unpack_archive("all.tar")
    os.remove("all.tar")


def import_generated():
    write("generated.py", text="VALUE = 7")
    sys.path.append(os.getcwd())
    return importlib.import_module("generated").VALUE


STEPS = [
    lambda: write("a"),
    lambda: write("log", "a"),
    lambda: write("b", "r+", "X"),
    lambda: write("b", "x"),
    lambda: write("missing/file"),
    lambda: write("b/file"),
    lambda: write("kept"),
    lambda: write("latest"),
    lambda: write("shortcut/../through_link"),
    lambda: write("twin"),
    lambda: io.FileIO("raw", "w").write(b"new"),
    lambda: Path(os.path.abspath("c")).write_text("by pathlib"),
    lambda: os.truncate("d", 2),
    lambda: (os.utime("e", (1, 1)), os.chmod("e", 0o600), os.stat("e").st_mtime),
    lambda: (os.link("f", "linked"), write("linked", "a"), os.remove("f")),
    lambda: os.remove("g"),
    lambda: os.remove("g"),
    lambda: write("g", "a"),
    lambda: os.replace("h", "a"),
    lambda: write("a", "a"),
    lambda: os.replace(write("a.tmp"), "i"),
    lambda: os.remove("i"),
    lambda: os.rmdir("tree"),
    lambda: os.remove("tree"),
    lambda: os.rename("tree", "kept"),
    lambda: os.mkdir("tree"),
    lambda: shutil.copytree("tree", "copy"),
    lambda: (os.remove("tree/one"), write("tree/deep/added"), os.rename("tree", "moved")),
    lambda: os.makedirs("tree/deep"),
    lambda: work_inside("moved/deep"),
    lambda: work_inside("tree/deep"),
    lambda: shutil.rmtree("moved"),
    lambda: (shutil.rmtree("old"), os.rename("copy", "old")),
    lambda: (os.remove("latest"), os.symlink("j", "latest"), write("latest", "a")),
    lambda: (os.remove("shortcut"), os.symlink("kept", "shortcut"), sorted(os.listdir("shortcut"))),
    lambda: shutil.copy2("j", b"k"),
    lambda: (sorted(glob.glob("*/*/*")), sorted(map(str, Path().rglob("one"))), os.access("log", os.W_OK)),
    lambda: (write(os.devnull), pickle.loads(pickle.dumps(open)) is open),
    lambda: in_another_process("fork"),
    lambda: in_another_process("spawn"),
    lambda: subprocess.call([sys.executable, "-c", "open('one', 'a').write('child')"], cwd="old", env={}),
    edit_mapped,
    add_row,
    save_through_temp,
    with_descriptors,
    unpack,
    import_generated,
]

if __name__ == "__main__":
    for number, step in enumerate(STEPS):
        try:
            print(number, step())
        except OSError as error:
            print(number, errno.errorcode[error.errno])
        show()
