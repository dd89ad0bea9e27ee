import math

from unstall.monitor.cgroup import ControlGroup

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"


def group(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return ControlGroup(root)


def test_version_2_takes_the_tightest_ancestor(tmp_path):
    found = group(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step\n",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/job/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/job/cpu.stat": "nr_throttled 4\nthrottled_usec 2500\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 300\nfile 600\nshmem 100\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
        },
    )
    assert (found.quota(), found.throttled_ns(), found.memory_limit(), found.memory_free()) == (1.5, 2.5e6, 1000, 600)


def test_a_hybrid_host_has_its_cpu_limit_in_version_1(tmp_path):
    found = group(
        tmp_path,
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n0::/\n",
            "proc/self/mountinfo": V2_MOUNT + "31 30 0:27 /docker/abc /cpu rw - cgroup cgroup rw,cpu,cpuacct\n",
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "cpu/cpu.stat": "throttled_time 77\n",
        },
    )
    assert (found.quota(), found.throttled_ns()) == (0.5, 77)


def test_with_no_control_groups_all_is_unknown(tmp_path):
    found = ControlGroup(tmp_path)
    assert (found.quota(), found.memory_limit()) == (None, None)
    assert math.isnan(found.throttled_ns())
