"""The step loop, which joins the scheduler to the executor."""
