"""Which device trains the networks."""

from importlib.util import find_spec


def get_device_name() -> str:
    """Without one of JAX's accelerator plugins it can only be the CPU, and JAX need not be imported to say so."""
    if find_spec("jax_plugins") is None and find_spec("libtpu") is None:
        return "cpu"
    import jax

    device = jax.devices()[0]
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
