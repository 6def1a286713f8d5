def hooks():
    return []
