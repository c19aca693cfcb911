from lanework.workbench.bench.classroom import _lost_runs
from lanework.workbench.bench.simulated_student import SimulatedStudent


def test_a_missing_repeated_or_failed_run_counts_as_lost():
    def run(number, status, file="", message=""):
        return {"student": f"Student {number}", "status": status, "file": file, "message": message}

    runs = [run(1, "complete", file="a.json.gz"), run(2, "waiting"), run(2, "running"), run(3, "failed", message="No.")]
    assert _lost_runs([SimulatedStudent(number, page=None) for number in range(1, 5)], runs) == [
        "Student 2 has 2 runs.",
        "Student 4 has 0 runs.",
        "The run of Student 3 has no result. No.",
    ]
