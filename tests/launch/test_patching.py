from ckptstore.launch.patching import wrap_method


def doubled(method, *args, **kwargs):
    return 2 * method(*args, **kwargs)


def test_wrappers_can_be_undone_in_the_order_that_they_came():
    class Model:
        def fit(self, epochs):
            return epochs

    first, second = (wrap_method(Model, "fit", doubled) for _ in range(2))
    assert Model().fit(epochs=1) == 4
    first()
    assert Model().fit(1) == 2
    second()
    assert Model().fit(1) == 1
