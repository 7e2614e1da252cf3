import os
import tempfile

# Before any of these packages is imported: they are to use no network, and to leave no settings.
_settings = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=_settings.name
)
