from tests.gpu.fixtures import expected, jobs, model, probes, reference  # noqa: F401
