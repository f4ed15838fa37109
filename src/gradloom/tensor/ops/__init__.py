"""Each op's checks, shape rule, gradient and portable definition."""
