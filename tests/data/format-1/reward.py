def digits(solution_str):
    return sum(map(str.isdigit, solution_str)) / 8 + len(set(solution_str)) / 1000
