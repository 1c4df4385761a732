"""The catalogue of operators, each with an exact form, and the inputs that they take."""
