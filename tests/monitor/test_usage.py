from unstall.monitor.usage import DiskUse
from unstall.store import folders, notes
from unstall.store.writer import Writer


def test_the_cap_counts_all_the_files_of_this_host_and_no_others(tmp_path):
    writer = Writer(str(tmp_path), notes.Process("here", 1, 0, 0.0), 0)
    for name, is_over in (("here-2", False), ("elsewhere-2", False), ("here-3", True)):
        (tmp_path / f"{name}-0.rec").write_bytes(bytes(400))
        DiskUse(writer, cap=1000).check()
        assert folders.is_thinned(str(tmp_path)) == writer.is_thinning == is_over
