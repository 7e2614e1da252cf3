# ONNX Runtime's headers for the Makefile's builds: those under ONNXRUNTIME_ROOT, or else
# conda-forge's if micromamba is there. Without either, the library is left out and its tests skip.
ONNXRUNTIME_PACKAGE := onnxruntime-cpp=1.20.1=*cpu
SETTINGS += $(WARPGATHER_ONNXRUNTIME) $(ONNXRUNTIME_ROOT)

ifneq ($(VENV),0)
ifeq ($(ONNXRUNTIME_ROOT)$(filter OFF,$(WARPGATHER_ONNXRUNTIME)),)
ifneq ($(shell command -v micromamba),)
export ONNXRUNTIME_ROOT := $(CURDIR)/.venv/onnxruntime
$(PACKAGE) wheel serving-wheel: .venv/onnxruntime.stamp

.venv/onnxruntime.stamp: bindings/onnxruntime/headers.mk | $(TOOLS)
	rm -rf .venv/onnxruntime
	micromamba create --yes --quiet --prefix '$(ONNXRUNTIME_ROOT)' --no-deps --override-channels \
	  --channel conda-forge '$(ONNXRUNTIME_PACKAGE)'
	touch $@
endif
endif
endif
