//! The store's tests. Each body runs on both back ends, on several topologies and, with the `mpi`
//! feature, in real processes under mpirun. Those that need a missing GPU are reported as ignored.

mod caches;
mod checkpoints;
mod faults;
mod files;
mod gathers;
mod kernels;
mod model;
mod optimizers;
mod support;
mod threads;

use libtest_mimic::{Arguments, Trial};
use support::{TOPOLOGIES, on_ranks};
use wholemem_core::{Device, Group};

/// Lists functions with their names.
#[macro_export]
macro_rules! cases {
    ($($name:ident),* $(,)?) => { &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*] };
}

/// Bodies that every rank of a given group runs.
type OnEachRank = &'static [(&'static str, fn(&Group))];
/// Bodies that form their own groups.
type Whole = &'static [(&'static str, fn(Device))];

const ON_EACH_RANK: [OnEachRank; 6] = [
    model::ON_EACH_RANK,
    gathers::ON_EACH_RANK,
    caches::ON_EACH_RANK,
    optimizers::ON_EACH_RANK,
    files::ON_EACH_RANK,
    threads::ON_EACH_RANK,
];
const WHOLE: [Whole; 8] = [
    model::WHOLE,
    gathers::WHOLE,
    caches::WHOLE,
    optimizers::WHOLE,
    checkpoints::WHOLE,
    files::WHOLE,
    faults::WHOLE,
    threads::WHOLE,
];

fn trial(name: String, runnable: bool, body: impl FnOnce() + Send + 'static) -> Trial {
    let test = move || {
        body();
        Ok(())
    };
    Trial::test(name.replace("store::", ""), test).with_ignored_flag(!runnable)
}

fn main() {
    support::install_hooks();
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        #[cfg(feature = "mpi")]
        [role, device, nodes] if role == "mpi-rank" => return mpi_rank(device, nodes),
        [role, folder] if role == "saver" => return checkpoints::save_for_ever(folder.as_ref()),
        _ => {}
    }
    let has_gpu = wholemem_core::system().gpus.is_ok();
    let mut trials = Vec::new();
    for (label, device, runnable) in [("cpu", Device::Cpu, true), ("gpu", Device::Cuda, has_gpu)] {
        for &(name, body) in ON_EACH_RANK.into_iter().flatten() {
            trials.push(trial(format!("{label}::{name}"), runnable, move || {
                TOPOLOGIES
                    .iter()
                    .for_each(|nodes| drop(on_ranks(device, nodes, body)))
            }));
        }
        for &(name, body) in WHOLE.into_iter().flatten() {
            trials.push(trial(format!("{label}::{name}"), runnable, move || {
                body(device)
            }));
        }
        for nodes in ["00", "0011", "010"] {
            trials.push(trial(
                format!("{label}::mpirun::nodes_{nodes}"),
                runnable && cfg!(feature = "mpi"),
                move || under_mpirun(label, nodes),
            ));
        }
    }
    trials.extend(
        checkpoints::ON_CPU
            .iter()
            .map(|&(name, body)| trial(format!("cpu::{name}"), true, move || body(Device::Cpu))),
    );
    trials.extend(
        kernels::ON_GPU.iter().map(|&(name, body)| {
            trial(format!("gpu::{name}"), has_gpu, move || body(Device::Cuda))
        }),
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn under_mpirun(device: &str, nodes: &str) {
    let mut mpirun = std::process::Command::new("mpirun");
    mpirun.args([
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        &nodes.len().to_string(),
    ]);
    let output = mpirun
        .arg(std::env::current_exe().unwrap())
        .args(["mpi-rank", device, nodes])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert_eq!(
        String::from_utf8_lossy(&output.stdout)
            .matches("finished")
            .count(),
        nodes.len()
    );
}

#[cfg(feature = "mpi")]
fn mpi_rank(device: &str, nodes: &str) {
    let group = support::builder(
        if device == "gpu" {
            Device::Cuda
        } else {
            Device::Cpu
        },
        nodes,
    )
    .mpi()
    .unwrap();
    ON_EACH_RANK
        .into_iter()
        .flatten()
        .for_each(|(_, body)| body(&group));
    println!("finished");
}
