"""What error messages tell a user to do. It imports nothing, as it is needed when CuPy is missing."""

INSTALL_ADVICE = (
    "install it with: pip install 'clika[cuda]' for a CUDA 13 driver, or 'clika[cuda12]' for CUDA 12 "
    "(nvidia-smi shows which), and keep only one CuPy package"
)
