# Packages, and the checks that they install.
.PHONY: wheel serving-wheel check-serving sdist toolkit manylinux compress check-installs check-size

# For every supported GPU, unless TORCH_CUDA_ARCH_LIST is set. CUDACXX chooses the toolkit.
wheel: $(TOOLS)
	$(RUN) -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir dist .

# The fused ONNX nodes alone, without PyTorch.
serving-wheel: $(TOOLS)
	$(RUN) -m pip wheel --no-deps --no-build-isolation --wheel-dir dist ./serving

check-serving: serving-wheel
	release/check_serving.sh $(PYTHON) dist/warpgather_onnxruntime-*.whl

sdist: .venv/release.stamp
	$(RUN) -m build --sdist --no-isolation --skip-dependency-check --outdir dist

# The nvcc that releases are built with. A CUDA 13 runtime needs a driver that many clusters lack.
toolkit: build/toolkit/bin/nvcc
build/toolkit/bin/nvcc:
	micromamba create --yes --quiet --prefix '$(CURDIR)/build/toolkit' --override-channels \
	  --channel conda-forge cuda-nvcc-impl=12.9 cuda-cudart-static=12.9

# The release wheel, built in a container so that it suits older systems. Needs Docker.
manylinux: .venv/release.stamp toolkit .venv/onnxruntime.stamp
	$(RUN) -m cibuildwheel --platform linux --output-dir dist
	$(MAKE) compress

# The same files in the same format, packed 8% smaller than zlib does. Needs AdvanceCOMP.
compress:
	advzip --recompress --shrink-normal dist/warpgather-*.whl

# Takes the wheel in dist/, and the committed sources.
OLDEST := build/pytorch-1.9
check-installs: check-size sdist check-serving $(OLDEST)/environment.stamp
	release/check_install.sh $(PYTHON) dist/warpgather-*.whl
	release/check_install.sh $(PYTHON) dist/warpgather-*.whl 'torch==2.10.*'
	release/check_install.sh $(OLDEST)/bin/python dist/warpgather-*.whl 'torch==1.9.1'
	release/check_install.sh $(PYTHON) dist/*.tar.gz
	release/check_install.sh $(OLDEST)/bin/python dist/*.tar.gz 'torch==1.9.1'
	release/check_install.sh $(PYTHON) 'git+file://$(CURDIR)'

check-size: compress
	@bytes=$$(stat -c %s dist/warpgather-*.whl); test "$$bytes" -lt 40000000 || \
	  { echo "The wheel must have fewer than 40000000 bytes, but has $$bytes." >&2; exit 1; }

.venv/release.stamp: release/requirements.txt $(TOOLS)
	$(RUN) -m pip install --requirement $<
	touch $@
