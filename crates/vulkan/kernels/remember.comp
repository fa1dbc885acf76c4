#version 460
// Writes a step's rows to a history's ring, and to the captured copy of it. A workgroup takes one slot of one run.

#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "history.glsl"

ARGUMENTS(History history; uint run_bytes; Address runs; Address rows;)

void copy_row(Address source, Address target) {
    for (uint at = gl_LocalInvocationID.x; at < history.row_bytes / 16; at += THREADS) {
        QuadsOut(target).at[at] = Quads(source).at[at];
    }
}

// The last position before `end` that has this workgroup's slot. There must be one.
uint last_before(uint end) { return end - 1 - (end - 1 - gl_WorkGroupID.x) % history.slots; }

void main() {
    uint slot = gl_WorkGroupID.x;
    Address run = after(runs, GROUP_Y * run_bytes);
    uvec4 head = Quads(run).at[0], both = slots_of(history, run, slot);
    uint first_token = head.x, start = head.z, end = start + head.w, captured = Quads(run).at[1].x;
    if (captured > 0 && slot < start + captured) {
        uint position = last_before(start + captured);
        copy_row(position < start ? both.xy : after(rows, (first_token + position - start) * history.row_bytes), both.zw);
    }
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
    if (slot < end && last_before(end) >= start) {
        copy_row(after(rows, (first_token + last_before(end) - start) * history.row_bytes), both.xy);
    }
}
