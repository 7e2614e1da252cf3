"""The extensions of mmdet3d 0.x, which BEVFormer and MapTR import for models that never call them.

Where one is not built, a stand-in lets the import succeed. Its functions raise when called.
"""

from __future__ import annotations

import sys

from warpgather._patching.rules import Provide

_EXTENSIONS = (
    "ball_query.ball_query_ext",
    "furthest_point_sample.furthest_point_sample_ext",
    "gather_points.gather_points_ext",
    "group_points.group_points_ext",
    "interpolate.interpolate_ext",
    "iou3d.iou3d_cuda",
    "knn.knn_ext",
    "paconv.assign_score_withk_ext",
    "roiaware_pool3d.roiaware_pool3d_ext",
    "spconv.sparse_conv_ext",
    "voxel.voxel_layer",
    # MapTR's copy of mmdet3d adds these.
    "bev_pool.bev_pool_ext",
    "bev_pool_v2.bev_pool_v2_ext",
)
_NO_NAME = "(?!)"


class _BeforeVersion1(Provide):
    """mmdet3d 1.x keeps some of these packages, but takes their operators from mmcv."""

    def expression(self) -> str:
        version = getattr(sys.modules.get("mmdet3d"), "__version__", "0.")
        return super().expression() if version.startswith("0.") else _NO_NAME


RULES = [_BeforeVersion1(f"mmdet3d.ops.{name}", has_other_operators=True) for name in _EXTENSIONS]
