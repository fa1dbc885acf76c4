//! How much RAM the machine has, and how much this process holds and may take.

use std::ptr;

use windows_sys::Win32::System::JobObjects::{
    JOB_OBJECT_LIMIT_JOB_MEMORY, JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, QueryInformationJobObject,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::{check, size};
use crate::{Bytes, Ram};

pub fn ram() -> Option<Ram> {
    let mut status = MEMORYSTATUSEX { dwLength: size::<MEMORYSTATUSEX>(), ..Default::default() };
    // SAFETY: the struct has its length.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).ok()?;
    Some(ram_from(&status, &job_limits().unwrap_or_default(), &counters()?))
}

/// The most RAM that this process has held.
pub fn peak_resident() -> Option<Bytes> {
    Some(Bytes::of(counters()?.PeakWorkingSetSize))
}

/// Windows sets no limit on the address space. Its limits on committed memory count in [`ram`].
pub fn address_room() -> Option<Bytes> {
    None
}

fn counters() -> Option<PROCESS_MEMORY_COUNTERS> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the struct has the size that is given.
    check(unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size::<PROCESS_MEMORY_COUNTERS>()) })
        .ok()?;
    Some(counters)
}

/// Those of the job that this process is in, as in a container.
fn job_limits() -> Option<JOBOBJECT_EXTENDED_LIMIT_INFORMATION> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    let bytes = size::<JOBOBJECT_EXTENDED_LIMIT_INFORMATION>();
    let own_job = ptr::null_mut();
    // SAFETY: the struct is the one for this class.
    let found = unsafe {
        QueryInformationJobObject(
            own_job,
            JobObjectExtendedLimitInformation,
            (&raw mut limits).cast(),
            bytes,
            ptr::null_mut(),
        )
    };
    check(found).ok().map(|()| limits)
}

fn ram_from(status: &MEMORYSTATUSEX, job: &JOBOBJECT_EXTENDED_LIMIT_INFORMATION, own: &PROCESS_MEMORY_COUNTERS) -> Ram {
    // Windows never overcommits, so free RAM is of no use beyond what may still be committed.
    let available = Bytes(status.ullAvailPhys.min(status.ullAvailPageFile));
    let mut ram = Ram { total: Bytes(status.ullTotalPhys), available };
    let limits =
        [(JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit), (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit)];
    for (flag, limit) in limits {
        if job.BasicLimitInformation.LimitFlags & flag != 0 {
            ram = ram.within(Bytes::of(limit), Bytes::of(own.PagefileUsage));
        }
    }
    ram
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commit_limit_and_a_job_bound_what_is_available() {
        let with = |may_commit, flags| {
            let status = MEMORYSTATUSEX {
                ullTotalPhys: 100,
                ullAvailPhys: 50,
                ullAvailPageFile: may_commit,
                ..Default::default()
            };
            let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION {
                ProcessMemoryLimit: 40,
                JobMemoryLimit: 30,
                ..Default::default()
            };
            job.BasicLimitInformation.LimitFlags = flags;
            let ram = ram_from(&status, &job, &PROCESS_MEMORY_COUNTERS { PagefileUsage: 5, ..Default::default() });
            [ram.total.0, ram.available.0]
        };
        assert_eq!([with(70, 0), with(20, 0)], [[100, 50], [100, 20]]);
        assert_eq!(with(70, JOB_OBJECT_LIMIT_PROCESS_MEMORY), [40, 35]);
        assert_eq!(with(70, JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_JOB_MEMORY), [30, 25]);
    }
}
