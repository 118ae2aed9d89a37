from lexp.devices.peak import steady_rate


def test_a_cpus_peak_changes_only_when_it_is_clearly_beaten(tmp_path, monkeypatch):
    monkeypatch.setenv("LEXP_CACHE", str(tmp_path))
    assert [steady_rate("a/cpu", rate) for rate in (2.0, 1.2, 2.1, 3.0, 2.0)] == [2.0, 2.0, 2.0, 3.0, 3.0]
    assert steady_rate("another", 1.0) == 1.0
