"""An override is told by the identity of the method, wherever that is defined."""

from skorch_keras_accel import KerasClassifier, KerasNet
from skorch_keras_accel._utils.overrides import overrides

import format_v1_nets as v1


class Base:
    def step(self):
        pass


class Ours(Base):
    def step(self):
        pass


def test_classes_and_instances_count_but_an_alias_does_not():
    class Same(Ours):
        step = Ours.step

    class Other(Ours):
        def step(self):
            pass

    patched = Ours()
    patched.step = print
    found = [overrides(obj, "step", Ours) for obj in (Ours(), Same(), Other(), patched)]
    assert found == [False, False, True, True]


def test_a_class_between_ours_and_its_base_counts():
    class Between(Base):
        def step(self):
            pass

    class Both(Ours, Between):
        pass

    assert overrides(Both(), "step", Base, after=Ours)
    assert not overrides(Ours(), "step", Base, after=Ours)


def test_the_module_that_a_class_claims_does_not_matter():
    class Disguised(KerasClassifier):
        __module__ = KerasNet.__module__

        def infer(self, x, **fit_params):
            return super().infer(x, **fit_params)

        infer.__module__ = KerasNet.__module__

    net = Disguised(v1.build, batch_size=4, verbose=0).fit(v1.X, v1.y)
    assert net.engine_reason_.startswith("Disguised overrides infer")
