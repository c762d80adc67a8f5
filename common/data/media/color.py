"""HDR and wide-gamut pictures to the BT.709 that video models were trained on (ITU-R BT.2100, BT.2087, BT.2408)."""

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR = PQ, HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

_WHITE = 203.0  # nits of diffuse white in an HDR picture
_KNEE = 0.7  # light below this share of white is kept as it is
_GAMMA = 2.4
_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def to_sdr(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """RGB from 0 to 1 as uint8. The curve is fixed, so brightness cannot flicker from frame to frame."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578) * (1e4 / _WHITE)
    elif transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = scene * (scene @ _LUMA)[..., None] ** 0.2 * (1000 / _WHITE)
    else:
        light = signal**_GAMMA
    if primaries != ColorPrimaries.BT709:  # HDR that does not name its primaries has BT.2020's
        light = np.maximum(light @ _TO_BT709.T, 0)
    if transfer in HDR:  # squeeze the brightest channel and scale the others with it, which keeps the hue
        peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
        over = (peak - _KNEE) / (1 - _KNEE)
        light = light * (_KNEE + (1 - _KNEE) * over / (1 + over)) / peak
    return np.rint(np.minimum(light, 1) ** (1 / _GAMMA) * 255).astype(np.uint8)
