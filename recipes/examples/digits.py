def repeats(solution_str, ground_truth):
    """A quarter for each time that the response has the digit."""
    return solution_str.count(ground_truth) / 4
