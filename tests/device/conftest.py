from support.fixtures import no_hook_is_left_installed, recorded  # noqa: F401
