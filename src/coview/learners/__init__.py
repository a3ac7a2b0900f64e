"""The linear, kernel, deep and ensemble learners, which the estimators share."""
