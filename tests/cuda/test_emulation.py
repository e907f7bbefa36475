"""The CUDA kernels pass the primitives' tests on the host shim, which catches planted bugs."""

import shutil
import subprocess

import pytest

from . import emulation

pytestmark = pytest.mark.xdist_group("cuda-emulation")

CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

KERNEL_TESTS = ("tests/cuda/test_paths.py", "tests/cuda/test_assertions.py")

LEFT_OUT = (
    # These are about the CPU library: its heap, its threads, its fork and what its copy finds.
    *("test_nothing_leaks", "at_any_thread_count", "has_the_same_bits", "test_fork.py"),
    *("test_peak_memory", "test_picked_rows", "a_copy_on_the_cpu"),
    # These kernels exist on the CPU alone.
    *("test_one_pass.py", "test_rows.py"),
    # These take minutes on the shim. The large samples are sized for the CPU's threads, and
    # test_paths.py has those that are sized for these kernels.
    *("test_large_samples", "(test_facts_never and large)", "nearly_all_empty"),
    "(test_arithmetic.py and test_long_sums)",
    # These run the same code as a neighbour does.
    "(test_small_samples and _add and not (float32 or bfloat16 or bool or complex64))",
    "(test_storage_is and _spmm_add)",
    # test_assertions.py breaks samples of each primitive, and `spaced` strides every argument.
    *("test_every_broken_pattern", "reversed_strides", "padded_rows", "lazily_negated"),
)

# The other dtypes, and the forms of storage.
SLOW = (
    "(test_small_samples and not (float32 or bfloat16 or bool or complex64))"
    " or test_storage_is or test_facts_never or test_expanded_and or test_destinations.py"
)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return emulation.compile_all(tmp_path_factory.mktemp("objects"))


def _assert_passes(objects, folder, kernel_tests, left_out, *options):
    result = emulation.run_tests(
        emulation.link(objects, folder),
        *(*kernel_tests, *KERNEL_TESTS, "tests/cuda/test_gpu.py"),
        *("tests/cuda/synchronisations.py", "tests/cuda/test_everyday_calls.py"),
        *("-k", f"not ({' or '.join(left_out)})", "--tb=short", *options),
        **CAPTURED,
    )
    assert result.returncode == 0, result.stdout[-8000:]


def test_the_kernels_pass_a_sample_of_the_tests_of_the_primitives(objects, tmp_path):
    files = [f"tests/kernels/test_{name}.py" for name in ("values", "by_hand", "bad_input")]
    _assert_passes(objects, tmp_path, files, (*LEFT_OUT, SLOW), "-m", "not sweep")


@pytest.mark.sweep
def test_the_kernels_pass_the_tests_of_the_primitives(objects, tmp_path):
    _assert_passes(objects, tmp_path, ["tests/kernels"], LEFT_OUT)


# The file to change, its right and wrong text, the file to rebuild, the test, and what it must say.
PLANTED = {
    "read past the end, with the right answer": (
        *("merge.cu", "j < b_count && b.at[j] == key", "b.at[j] == key && j < b_count", "merge.cu"),
        *("test_merge_searches_past_the_last_key", "AddressSanitizer: heap-buffer-overflow"),
    ),
    "assertion that is off by one": (
        *(
            "gather.cu",
            "source >= -1 && source < bound",
            "source >= -1 && source <= bound",
            "gather.cu",
        ),
        *("test_a_position_out_of_bounds_is_asserted", "AddressSanitizer: heap-buffer-overflow"),
    ),
    "shuffle that skips a step": (
        *("lanes.cuh", "int distance = 1;", "int distance = 2;", "sddmm.cu"),
        *("test_sddmm_is_right_for_every_size_of_lane_group", "Tensor-likes are not equal"),
    ),
    "shuffle that some lanes miss": (
        *("check.cu", "distance < kWarp;", "distance < kWarp && own.descents;", "check.cu"),
        *("test_check_hears_from_every_thread", "every lane of a warp must reach a shuffle"),
    ),
    "missing barrier": (
        *("check.cu", "__syncthreads();", "", "check.cu"),
        *("test_check_hears_from_every_thread", "the indices changed while they were being read"),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, objects, tmp_path):
    changed, right, wrong, rebuilt, test, report = PLANTED[bug]
    for folder in ("cuda", "csrc"):
        shutil.copytree(emulation.ROOT / folder, tmp_path / folder)
    path = tmp_path / "cuda" / changed
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    planted = emulation.compile_file(tmp_path / "cuda" / rebuilt, tmp_path)
    others = [file for file in objects if file.name != planted.name]
    library = emulation.link([planted, *others], tmp_path)
    result = emulation.run_tests(library, "-x", *KERNEL_TESTS, "-k", test, **CAPTURED)
    assert result.returncode != 0
    assert report in result.stdout, result.stdout[-8000:]
