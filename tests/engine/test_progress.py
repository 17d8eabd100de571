"""What a run tells before its first step, and of kernels compiled after it."""

from engine_runs import EXECUTOR, Facts, run_engine
from stepscope_kernels.operations import Compilations


def test_a_load_reports_how_far_it_is_and_a_loaded_model_skips_it(tiny_model):
    def loading(facts):
        return [fraction for stage, fraction in facts.stages if stage == "Loading the weights"]

    EXECUTOR.unload()
    cold, warm = (run_engine(tiny_model, ["Hi"], max_tokens=1) for _ in range(2))
    assert loading(cold) == sorted(loading(cold))
    assert loading(cold)[0] == 0 and len(set(loading(cold))) > 2 and loading(cold)[-1] <= 1
    assert not loading(warm)


def test_only_the_step_in_which_a_kernel_was_compiled_says_so(tiny_model):
    class CompilingInStep3(Facts):
        def cancelled(self):
            if len(self.records) == 3:
                Compilations.record()
            return False

    facts = run_engine(tiny_model, ["Hi"], facts=CompilingInStep3(), max_tokens=6, ignore_eos=True)
    assert [step.step for step in facts.steps if step.compiled] == [3]
