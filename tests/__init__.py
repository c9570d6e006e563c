import os

# Every process that can run CUDA code imports this package first: pytest's workers, Triton's
# interpreter and the ranks that have a simulated GPU.
if "CUDA_COVERAGE" in os.environ:
    from tests import cuda_coverage

    cuda_coverage.start(os.environ["CUDA_COVERAGE"])
