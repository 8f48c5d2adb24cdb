from chaos import harness, jobs


def test_every_kind_of_job_survives_random_kills(tmp_path):
    counts = harness.torment(kills=35, seed=1, root=tmp_path, kills_per_job=5)
    assert counts["workers killed"] + counts["coordinators killed"] == 35
    assert all(counts[f"{name} jobs finished"] for name in jobs.JOBS)
