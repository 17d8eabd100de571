"""Was that change better, and did it alter the output?"""
