//! Processes that exit while the GPU is busy.

use crate::support::*;
use cudarc::driver::{CudaContext, LaunchConfig};
use std::time::Duration;
use wholemem_core::*;

pub const ON_GPU: crate::Whole = crate::cases![no_release_is_running_when_the_driver_shuts_down];

/// Spins for half a second, which is longer than a drop waits.
const KERNEL: &str = r#"
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void spin() {
  unsigned long long start = nanoseconds();
  while (nanoseconds() - start < 500000000) {}
}"#;

fn no_release_is_running_when_the_driver_shuts_down(_: Device) {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("drop-and-exit")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "0 releases\n");
}

/// The child process: drops a table behind a long kernel, and exits.
pub fn drop_and_exit() {
    let context = CudaContext::new(0).unwrap();
    // Handlers run in reverse order, so this one follows the library's, and precedes the driver's.
    // SAFETY: the handler lives as long as the process.
    unsafe { libc::atexit(print_running_releases) };
    let group = builder(Device::Cuda, "0").threads(1).unwrap().remove(0);
    let table = TableBuilder::new(&[1 << 20, 4], DType::F32)
        .build(&group)
        .unwrap();

    let ptx = cudarc::nvrtc::compile_ptx(KERNEL).unwrap();
    let module = context.load_module(ptx).unwrap();
    let kernel = module.load_function("spin").unwrap();
    let stream = context.new_stream().unwrap();
    let config = LaunchConfig::for_num_elems(1);
    // SAFETY: the kernel takes no arguments.
    unsafe { stream.launch_builder(&kernel).launch(config) }.unwrap();

    drop(table);
    std::process::exit(0);
}

extern "C" fn print_running_releases() {
    // A thread is listed for a moment after its work has ended.
    std::thread::sleep(Duration::from_millis(100));
    let releases = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok())
        .filter(|name| name.starts_with("wholemem-rel"))
        .count();
    println!("{releases} releases");
}
