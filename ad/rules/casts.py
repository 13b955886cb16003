"""Changes of dtype, and of memory.

As in JAX, a complex cotangent pairs with a tangent as `real(ct * tangent)`, with no conjugate.
That is why the imaginary parts below change sign.
"""

import jax
from jax import lax
from jax.extend.core.primitives import device_put_p

from anfgrad.ad.rules.common import cast, unchanged, zeros_like
from anfgrad.ad.rules.registry import define, define_elementwise
from anfgrad.ir.memory_spaces import DEVICE, HOST

define_elementwise(lax.convert_element_type_p, lambda ct, out, x, **_: cast(ct, x.dtype))
define_elementwise(lax.copy_p, unchanged)
define_elementwise(
    lax.reduce_precision_p, lambda ct, out, x, **bits: lax.reduce_precision(ct, **bits)
)

define_elementwise(lax.real_p, lambda ct, out, z: lax.complex(ct, zeros_like(ct)))
define_elementwise(lax.imag_p, lambda ct, out, z: lax.complex(zeros_like(ct), -ct))
define_elementwise(lax.conj_p, lambda ct, out, z, **_: cast(lax.conj(ct), z.dtype))
define_elementwise(
    lax.complex_p, lambda ct, out, x, y: lax.real(ct), lambda ct, out, x, y: -lax.imag(ct)
)

define(
    device_put_p,
    lambda ct, out, x, **_: jax.device_put(ct[0], jax.typeof(x).memory_space),
    covers=lambda *types, devices, **_: devices in ((HOST,), (DEVICE,)),
)
