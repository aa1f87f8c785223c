//! What only a GPU has: the caller's own kernels, and managed memory.

use crate::support::*;
use cudarc::driver::{CudaContext, CudaFunction, DeviceRepr, LaunchConfig, PushKernelArg};
use std::sync::Arc;
use wholemem_core::*;

pub const ON_GPU: crate::Whole = crate::cases![
    a_users_kernel_addresses_a_mapped_table,
    managed_memory_holds_a_table
];

const KERNEL: &str = r#"
extern "C" __global__ void row_sums(wholemem::Table table, float* sums) {
  const float* row = table.row<float>(blockIdx.x);
  sums[blockIdx.x] = row[0] + row[1];
}"#;

/// The kernel's `wholemem::Table`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct TableArgument([u8; 64]);

// SAFETY: plain bytes, laid out as the kernel's struct.
unsafe impl DeviceRepr for TableArgument {}

/// Runs `kernel` with one block for each row of `table`.
fn row_sums(context: &Arc<CudaContext>, kernel: &CudaFunction, table: &Table) -> Vec<f32> {
    let view = table.device_view().unwrap();
    let sums = DeviceBuffer::<f32>::zeros(table.group(), table.rows() as usize).unwrap();
    let config = LaunchConfig {
        grid_dim: (table.rows() as u32, 1, 1),
        block_dim: (1, 1, 1),
        shared_mem_bytes: 0,
    };
    let stream = context.default_stream();
    let table_argument = TableArgument(view.argument().try_into().unwrap());
    let sums_address = sums.address();
    let mut launch = stream.launch_builder(kernel);
    launch.arg(&table_argument).arg(&sums_address);
    // SAFETY: the arguments are the kernel's, and it writes one sum for each row.
    unsafe { launch.launch(config) }.unwrap();
    sums.to_vec().unwrap()
}

fn a_users_kernel_addresses_a_mapped_table(device: Device) {
    let values = ramp(2000);
    let expected: Vec<f32> = values.chunks(2).map(|row| row[0] + row[1]).collect();
    let ptx = cudarc::nvrtc::compile_ptx([CUDA_HEADER, KERNEL].concat()).unwrap();
    on_ranks(device, "000", |group| {
        let context = CudaContext::new(group.gpu().unwrap()).unwrap();
        let module = context.load_module(ptx.clone()).unwrap();
        let kernel = module.load_function("row_sums").unwrap();
        for (layout, partition) in [
            (Layout::Continuous, Partition::Even),
            (Layout::Chunked, Partition::RoundRobin(7)),
            (Layout::Chunked, Partition::Counts(vec![1, 0, 999])),
        ] {
            let table = TableBuilder::from_array(&[1000, 2], &values)
                .layout(layout)
                .partition(partition)
                .build(group)
                .unwrap();
            assert_eq!(row_sums(&context, &kernel, &table), expected);
        }
    });
}

fn managed_memory_holds_a_table(device: Device) {
    let values = ramp(4000);
    let ids = zipf(1, 1000, 500);
    let expected = rows_of(&values, &ids, 4);
    for nodes in ["0", "001"] {
        on_ranks(device, nodes, |group| {
            let table = TableBuilder::from_array(&[1000, 4], &values)
                .location(Location::Managed)
                .build(group)
                .unwrap();
            for (destination, read_mostly) in [(Location::Host, true), (Location::Device, false)] {
                table.migrate(destination, read_mostly).unwrap();
                assert_eq!(table.gather::<f32>(&ids).unwrap(), expected);
            }
            table.scatter(&[999], &[1f32; 4]).unwrap();
            assert_eq!(table.gather::<f32>(&[999]).unwrap(), [1.0; 4]);

            let huge = TableBuilder::new(&[1 << 36, 64], DType::F32)
                .location(Location::Managed)
                .build(group);
            fails(huge, ErrorKind::OutOfMemory, &["host memory with a cache"]);
        });
    }
}
