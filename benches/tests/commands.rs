//! The program as its users run it.

use serde_json::Value;
use std::process::{Command, Output};

fn run(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_wholemem-bench"))
        .args(arguments.split(' '))
        .output()
        .unwrap()
}

fn rows(arguments: &str) -> Vec<Value> {
    let output = run(&format!("{arguments} --json"));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

const SMALL: &str =
    "--rows 5000 --dim 6 --batch 2000 --iters 2 --warmup 1 --nodes 2 --ranks-per-node 2";

#[test]
fn each_arm_sends_fewer_rows_than_the_one_before() {
    for operation in [
        "gather --dtype bf16",
        "gather --ids graph",
        "scatter",
        "step --optimizer adam",
    ] {
        let arms = rows(&format!(
            "{operation} {SMALL} --layout plain,distributed,hierarchy"
        ));
        let crossing: Vec<u64> = arms
            .iter()
            .map(|arm| arm["rows_crossing_nodes"].as_u64().unwrap())
            .collect();
        assert!(
            crossing[0] >= crossing[1] && crossing[1] > crossing[2],
            "{operation}: {crossing:?}"
        );
        assert!(
            arms.iter()
                .all(|arm| arm["verified"] == true && arm["emulated_nodes"] == true)
        );
    }
}

#[test]
fn edge_lists_read_alike_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let saved = [
        "0,1\n1,2\n2,3\n",
        "\u{feff}Id 1,Id 2\r\n0,1\r\n1, 2\r\n\r\n2,3",
        "# A graph\n0\t1\n1 2\n2;3;\n",
    ];
    let read = saved.map(|text| {
        std::fs::write(folder.path().join("edges.csv"), text).unwrap();
        let row = rows(&format!(
            "gather {SMALL} --ids graph:{}/edges.csv",
            folder.path().display()
        ))
        .remove(0);
        [&row["rows"], &row["batch"], &row["verified"]].map(Value::clone)
    });
    assert!(
        read.iter().all(|each| each == &read[0]) && read[0][0] == 4 && read[0][2] == true,
        "{read:?}"
    );
}

#[test]
fn the_check_passes_and_the_model_follows_the_link() {
    let checks = rows("check --nodes 2 --ranks-per-node 2 --operations 200 --link-mib 1");
    assert!(checks.len() >= 9 && checks.iter().all(|check| check["verified"] == true));
    let [slow, fast] = [1, 10].map(|gbit| {
        let arms = rows(&format!(
            "project --nodes 4 --rows 5000 --batch 2000 --work-ms 0 --link-gbit {gbit}"
        ));
        arms[2]["projected_ms"].as_f64().unwrap()
    });
    assert!((slow / fast - 10.0).abs() < 0.1);
}

#[test]
fn bad_flags_are_named() {
    for (arguments, words) in [
        ("gather --ids normal", "normal"),
        ("gather --ids graph:missing.csv", "missing.csv"),
        ("gather --ids replay:nowhere", "rank0.npy"),
        ("gather --layout chunked --nodes 2", "chunked"),
        ("gather --rows 1099511627776 --dim 1048576", "bytes"),
    ] {
        let output = run(arguments);
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && text.contains(words),
            "{arguments}: {text}"
        );
    }
}
