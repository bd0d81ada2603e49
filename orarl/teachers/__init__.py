"""A teacher's vocabulary, prompt and scores, and the checks that it suits the student."""
