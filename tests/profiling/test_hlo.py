"""Parsing optimized HLO."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gsat_jax.profiling.hlo import Kernel, parse_kernels, parse_stage

GPU_HLO = """HloModule jit_f, is_scheduled=true

%row (p: f32[10,4], i: s32[], h: f32[4]) -> f32[10,4] {
  %p = f32[10,4]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %h = f32[1,4]{1,0} parameter(2)
  %t = f32[1,4]{1,0} tanh(%h), metadata={op_name="jit(f)/vmap(encode)/Encoder/while/body/tanh"}
  ROOT %u = f32[10,4]{1,0} dynamic-update-slice(%p, %t, %i, %i)
}

%body (c: (s32[], f32[10,4], f32[1,4])) -> (s32[], f32[10,4], f32[1,4]) {
  %c = (s32[], f32[10,4]{1,0}, /*index=2*/f32[1,4]{1,0}) parameter(0)
  %i.1 = s32[] get-tuple-element(%c), index=0
  %all = f32[10,4]{1,0} get-tuple-element(%c), index=1
  %h.1 = f32[1,4]{1,0} get-tuple-element(%c), index=2
  %write = f32[10,4]{1,0} fusion(%all, %i.1, %h.1), kind=kLoop, calls=%row, control-predecessors={%h.1}
  ROOT %next = (s32[], f32[10,4]{1,0}, f32[1,4]{1,0}) tuple(%i.1, %write, %h.1)
}

ENTRY %main (x: (s32[], f32[10,4], f32[1,4]), w: bf16[4,3]) -> f32[10,3] {
  %x = (s32[], f32[10,4]{1,0}, f32[1,4]{1,0}) parameter(0)
  %w = bf16[4,3]{1,0} parameter(1)
  %loop = (s32[], f32[10,4]{1,0}, f32[1,4]{1,0}) while(%x), condition=%unused, body=%body, \
metadata={op_name="jit(f)/vmap(encode)/Encoder/while"}, backend_config={"known_trip_count":{"n":"10"}}
  %states = f32[10,4]{1,0} get-tuple-element(%loop), index=1
  %gemm = (f32[10,3]{1,0}, s8[4194304]{0}) custom-call(%states, %w), custom_call_target="__cublas$gemm", \
metadata={op_name="jit(f)/decode/dot_general"}, backend_config={"lhs_contracting_dimensions":["1"]}
  %out = f32[10,3]{1,0} get-tuple-element(%gemm), index=0
  ROOT %unnamed = f32[10,3]{0,1} copy(%out)
}
"""


def test_parsing_of_loops_in_place_updates_library_calls_and_unnamed_copies():
    assert parse_kernels(GPU_HLO) == [
        Kernel("write", "encode", launches=10, flops=4, bytes=4 + 16 + 16),
        Kernel("gemm", "decode", launches=1, flops=2 * 10 * 4 * 3, bytes=160 + 24 + 120),
        Kernel("unnamed", "decode", launches=1, flops=0, bytes=240),
    ]


@pytest.mark.parametrize(
    ("op_name", "stage"),
    [
        ("jit(f)/Network/embed/Network._embed/words/gather", "embed"),
        ("jit(train_step)/transpose(jvp(vmap(encode)))/Encoder/while/body/mul", "encode, backward"),
        ("jit(f)/while/body/closed_call/update_set/jit(_where)/select_n", "update_set"),
        ("jit(f)/vmap(jit(_where))/select_n", None),
        ("weights", None),
    ],
)
def test_a_stage_is_the_outermost_named_scope(op_name, stage):
    assert parse_stage(op_name) == stage


def test_the_stages_and_flops_of_a_real_program():
    def apply_layers(x, first, second):
        with jax.named_scope("first"):
            x = jnp.maximum(x @ first, 0)
        with jax.named_scope("second"):
            return x @ second

    compiled = jax.jit(apply_layers).lower(*(np.ones(shape, "f") for shape in ((32, 64), (64, 96), (96, 16)))).compile()
    kernels = parse_kernels(compiled.as_text())
    assert {kernel.stage for kernel in kernels} == {"first", "second"}
    assert sum(kernel.flops for kernel in kernels) == pytest.approx(2 * 32 * 96 * (64 + 16), rel=0.05)
