//! A fused matmul, with all that surrounds it: its row op, the loading of its weights from RAM or disk, and the CPU's
//! share.

use outcore_ops::layout::STRIP;
use outcore_ops::{Move, Op, Path, RowRun, Value};

use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, HostAction, Setting, Shader, Step, Work};
use crate::compile::{Form, FusedMatMul, RowOp, Source, Target};

/// The arguments of `import.comp`, which copies rows with strides, such as the CPU's results. Sizes count floats.
pub(super) struct Import {
    pub rows: usize,
    pub width: usize,
    pub source: u64,
    pub source_stride: usize,
    pub target: u64,
    pub target_stride: usize,
    /// A table with an entry for each row, or null if every row is imported in order.
    pub addresses: u64,
}

impl Step<'_> {
    pub(super) fn fused_matmul(&self, matmul: &FusedMatMul, dispatch_groups: &mut DispatchGroups) {
        let FusedMatMul { input, row_op, routing, ref targets } = *matmul;
        let runs = || targets.iter().flat_map(|Target { id, .. }| &self.placement.matrices[id.0]);
        let cpu_takes_share = self.cpu_takes_share && runs().any(|run| run.path == Path::Cpu);
        let has_staged_rows = runs().any(RowRun::is_staged);
        let inline = row_op.filter(|row_op| !cpu_takes_share && !has_staged_rows && self.can_inline(matmul, row_op));
        if let (Some(row_op), None) = (row_op, inline) {
            self.before_matmul(row_op, dispatch_groups);
        }
        let layer = routing.map(|routing| self.layer(routing).1);
        let first = layer.map_or(targets[0].id, |layer| layer.matrices[0].0);
        let load = self.loads.iter().position(|load| load.matrix == first);
        let is_last = layer.is_none_or(|layer| targets.iter().any(|&Target { result, .. }| result == layer.output));

        let from_disk = targets
            .iter()
            .find(|Target { id, .. }| self.placement.matrices[id.0].iter().any(|run| run.path == Path::Disk));
        dispatch_groups.host_action(from_disk.map(|&Target { id, .. }| HostAction::ReadRows(id)));
        if cpu_takes_share {
            dispatch_groups.push(DispatchGroup::of("export", self.export(input)));
            dispatch_groups.host_action(Some(HostAction::MarkCpuInput));
        }
        dispatch_groups.host_action(load.filter(|_| targets[0].id == first).map(HostAction::AwaitLoad));
        self.expand(matmul).into_iter().for_each(|group| dispatch_groups.push(group));
        dispatch_groups.push(self.matmul(matmul, inline));
        dispatch_groups.host_action(load.filter(|_| is_last).map(HostAction::ReleaseLoad));
        targets.iter().for_each(|&target| self.staged_rows(input, target, dispatch_groups));
        self.sum_groups(matmul, dispatch_groups);
        if cpu_takes_share {
            dispatch_groups.host_action(Some(HostAction::CpuRows {
                input,
                matrices: targets.iter().map(|target| target.id).collect(),
            }));
            dispatch_groups.push(self.import_rows(targets));
        }
        if let Some(routing) = routing.filter(|&routing| is_last && self.misses_of(self.layer(routing).0).uses_cpu()) {
            self.import_experts(routing, dispatch_groups);
        }
    }

    /// A row op that the matmul does not repeat. A GLU of thin matrices adds up their groups itself, and so need not wait
    /// for the dispatch group that does that for other readers.
    fn before_matmul(&self, mut row_op: RowOp, dispatch_groups: &mut DispatchGroups) {
        if let Source::Op(Op::Glu { gate, up, activation }) = row_op.source
            && [gate, up].iter().all(|value| dispatch_groups.being_summed.contains(value))
            && self.graph.shape(gate) == self.graph.shape(up)
            && row_op.add.is_none()
        {
            row_op.source = Source::GluOfPartials { gate, up, activation };
            dispatch_groups.joins = true;
        }
        dispatch_groups.push(self.row_op(row_op));
    }

    /// The runs of a matrix that come from pageable RAM. They share one buffer, so each has a dispatch group to itself.
    fn staged_rows(&self, input: Value, target: Target, dispatch_groups: &mut DispatchGroups) {
        for run in &self.placement.matrices[target.id.0] {
            let Path::Staged(from) = run.path else { continue };
            let bytes = run.strips.len() * self.graph.matrices[target.id.0].strip_bytes();
            dispatch_groups.host_action(Some(HostAction::StageRows(Move { from, to: run.place, bytes })));
            let dispatches = self.dense(input, target, [run].into_iter(), false);
            dispatch_groups.push(DispatchGroup { name: "staged rows".into(), dispatches, host_actions: Vec::new() });
        }
    }

    /// Gives the CPU its input.
    pub(super) fn export(&self, input: Value) -> Dispatch {
        self.copy(self.buffer(input, Form::Floats), self.exchange(self.compiled.cpu_input), self.float_bytes(input))
    }

    /// The CPU's results are as [`outcore_ops::RowTask`] says.
    fn import_rows(&self, targets: &[Target]) -> DispatchGroup {
        let mut source = self.exchange(self.compiled.cpu_results);
        let mut dispatches = Vec::new();
        for &Target { id, result } in targets {
            let stride = self.graph.matrices[id.0].rows;
            let count = self.count(result);
            for run in self.placement.matrices[id.0].iter().filter(|run| run.path == Path::Cpu) {
                let first = run.strips.start * STRIP;
                let padded = run.strips.len() * STRIP;
                dispatches.push(self.import(Import {
                    rows: count,
                    width: padded.min(stride - first),
                    source,
                    source_stride: padded,
                    target: self.buffer(result, Form::Floats) + 4 * first as u64,
                    target_stride: stride,
                    addresses: 0,
                }));
                source += (4 * count * padded) as u64;
            }
        }
        DispatchGroup { name: "import".into(), dispatches, host_actions: Vec::new() }
    }

    pub(super) fn import(&self, import: Import) -> Dispatch {
        let Import { rows, width, source, source_stride, target, target_stride, addresses } = import;
        let kernel = self.kernel(Shader::Import, 256).with([(Setting::Routed, (addresses != 0).into())]);
        Dispatch {
            kernel,
            workgroups: [rows, width.div_ceil(256), 1],
            arguments: Arguments::new(&[width, source_stride, target_stride], &[], &[source, target, addresses]),
            work: Work::NONE,
        }
    }
}
