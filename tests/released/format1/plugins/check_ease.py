from recframe.testing import ModelContract


class TestEase(ModelContract):
    model = "ease"
