# The tests on the PyTorchs that use the C interface: conda-forge's CPU builds, each with the wheel
# of the development build. Needs micromamba.
.PHONY: test-oldest test-old

CONDA_1.9 := python=3.8.20 pytorch=1.9.1=cpu* torchvision=0.10.1=*cpu numpy=1.24.4
CONDA_1.13 := python=3.9.18 pytorch=1.13.1=cpu* torchvision=0.14.1=cpu* numpy=1.23.5 mmcv-full=1.7.1=cpu*
CONDA_2.1 := python=3.10 pytorch=2.1.2=cpu* torchvision=0.16.1=cpu* numpy=1.26.4 setuptools=75
CONDA_2.4 := python=3.8.20 pytorch=2.4.0=cpu* torchvision=0.19.0=cpu* numpy=1.24.4
CONDA_2.5 := python=3.11 pytorch=2.5.1=cpu* torchvision=0.20.1=cpu* numpy=2.4.6
CONDA_2.6 := python=3.11 pytorch=2.6.0=cpu* torchvision=0.21.0=cpu* numpy=2.4.6
CONDA_2.7 := python=3.11 pytorch=2.7.1=cpu* torchvision=0.24.0=cpu* numpy=2.4.6
CONDA_2.8 := python=3.11 pytorch=2.8.0=cpu* torchvision=0.24.0=cpu* numpy=2.4.6
CONDA_2.9 := python=3.12 pytorch=2.9.1=cpu* torchvision=0.24.1=cpu* numpy=2.3.5

test-oldest: test-pytorch-1.9
test-old: $(patsubst CONDA_%,test-pytorch-%,$(sort $(filter CONDA_1.% CONDA_2.%,$(.VARIABLES))))

# One instruction set is enough, since the kernels are the same on every route.
test-pytorch-%: build/pytorch-%/environment.stamp build/wheel.stamp
	build/pytorch-$*/bin/python -m pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	CONDA_PREFIX='$(CURDIR)/build/pytorch-$*' build/pytorch-$*/bin/python -m pytest -q \
	  -o cache_dir=build/pytorch-$*/cache -k 'not (cuda or baseline or avx512 or large)' $(ARGS)

.PRECIOUS: build/pytorch-%/environment.stamp
build/pytorch-%/environment.stamp: tests/old_pytorch/environments.mk tests/old_pytorch/requirements.txt
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix '$(CURDIR)/$(@D)' --override-channels \
	  --channel conda-forge pip $(foreach one,$(CONDA_$*),'$(one)')
	$(@D)/bin/python -m pip install --quiet --requirement tests/old_pytorch/requirements.txt
	touch $@

build/wheel.stamp: $(PACKAGE) $(MODULES)
	rm -rf build/wheel
	TORCH_CUDA_ARCH_LIST='$(ARCHITECTURES)' $(RUN) -m pip wheel --quiet --no-deps \
	  --no-build-isolation --wheel-dir build/wheel --config-settings build-dir=build/dev .
	touch $@
