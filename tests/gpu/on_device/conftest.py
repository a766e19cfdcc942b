from tests.gpu.fixtures import check_kernels, expected, jobs, model, reference  # noqa: F401
