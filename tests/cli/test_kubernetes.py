"""`trainer k8s`, validated by a real API server and run by podman."""

import json
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import (
    IMAGES,
    ROOT,
    TINY,
    container_engine,
    flags,
    free_port,
    logged_steps,
    manifest,
    missing,
    outcome,
    program,
    spawn,
    wait_for,
)

from trainer.pipelines.registry import PIPELINES
from trainer.settings.kubernetes import JobSettings

IMAGE = "--image=trainer:cpu-lowmem"
STORED = ["--data=s3://bucket/books", "--out=s3://bucket/run"]
# Texts that YAML, as Kubernetes reads it, would take for something else.
NOT_TEXT = [
    "true",
    "Y",
    "n",
    "On",
    "null",
    "1E3",
    "1e-3",
    "0X1F",
    "0o17",
    "1_000",
    "2024-01-01",
    "",
]
PLACEMENT = [
    *("--runtime-class=nvidia", "--service-account=trainer", "--queue=team.a"),
    *("--image-pull-secret=one,two", "--image-pull-secret=one"),
    *("--node-selector=kubernetes.io/arch=amd64", "--node-selector=spot=true"),
    *("--toleration=spot=true:NoSchedule,gpu:NoExecute", "--toleration=nvidia.com/gpu"),
]


@pytest.fixture(autouse=True)
def callers_store(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "callers-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "callers-secret")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")


def job_of(text):
    return list(yaml.safe_load_all(text))[-1]


def pod_of(text):
    return job_of(text)["spec"]["template"]["spec"]


def container_of(text):
    return pod_of(text)["containers"][0]


def claims_of(text):
    claims = [volume.get("persistentVolumeClaim") for volume in pod_of(text)["volumes"]]
    return [claim["claimName"] for claim in claims if claim]


def variables_of(text):
    """Each variable's value, or its reference to a Secret."""
    return {
        entry["name"]: entry["value"] if "value" in entry else entry["valueFrom"]["secretKeyRef"]
        for entry in container_of(text)["env"]
    }


@pytest.mark.parametrize("name", [*IMAGES, "object-storage"])
def test_each_example_is_what_its_command_prints(name, trainer):
    command, _, manifests = (ROOT / f"configs/kubernetes/{name}.yaml").read_text().partition("\n")
    assert trainer(*shlex.split(command.removeprefix("# trainer"))).out == manifests
    assert container_of(manifests)["image"] == f"trainer:{name}" or name not in IMAGES


def test_the_job_runs_the_settings_that_were_checked(trainer, data, tmp_path, monkeypatch):
    (config := tmp_path / "settings.yaml").write_text("max_steps: 7\nlr: 1e-4\n")
    given = [
        "--config",
        config,
        "--no-compile",
        "--max_time",
        "2h",
        "--sample-prompt=$(HF_TOKEN)\n- x",
    ]
    with monkeypatch.context() as patch:
        patch.setenv("TRAINER_SEED", "5")
        patch.setenv("HF_TOKEN", "hf_secret")
        text = trainer("k8s", "gpt", *given, IMAGE).out
        dry = ["--dry-run", "--json", "--data", data, *flags(n_layer=1, n_embd=20, seq_len=8)]
        expected = trainer("gpt", *given, *dry).json["settings"]
    arguments = container_of(text)["args"]
    assert "--sample-prompt=$$(HF_TOKEN)\n- x" in arguments and "hf_secret" not in text
    in_pod = trainer(*(argument.replace("$$", "$") for argument in arguments), *dry).json[
        "settings"
    ]
    assert in_pod == expected | {"config": None}


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["gpt", IMAGE, "--overwrite"], "each retry would delete"),
        (["gpt", IMAGE, "--resume"], "first start"),
        (["gpt", IMAGE, "--dry-run"], "trains nothing"),
        (["gpt", IMAGE, "--out=/output/../tmp/run"], "would go with the pod"),
        (["gpt", IMAGE, "--data=books/"], "not a path in the pod"),
        (["sft", IMAGE, "--model=./mine"], "not a path in the pod"),
        (["gpt", IMAGE, "--nodes=2", "--node-rank=1"], "numbers its nodes"),
        (["gpt", IMAGE, "--gpus=1"], "not use it"),
        (["gpt", "--image=trainer:cuda-consumer", "--gpus=0"], "--device cpu"),
        (["gpt", "--image=a", "--gpus=4", "--processes=2"], "disagree"),
        (["gpt", IMAGE, "--max-step=3"], "Did you mean --max-steps"),
        (["gpt", IMAGE, "--n-head=7"], "not divisible"),
        (["gpt", IMAGE, "--name=My_Job"], "small letters"),
        (["continual", IMAGE], "Give --model"),
        (["gpt", IMAGE, "--data=/output/"], "writes to"),
        (["gpt", IMAGE, "--compile"], "compiler"),
        (["gpt", IMAGE, "--memory=2Gi", "--memory-limit=2Gi", "--processes=2"], "adds up"),
        (["gpd", IMAGE], "Did you mean gpt"),
        (["gpt"], "needs --image"),
        (["gpt", IMAGE, "--data=s3://b/run/", "--out=s3://b/run"], "writes to"),
        (["gpt", IMAGE, "--node-selector=spot"], "such as kubernetes.io/arch=amd64"),
        (["gpt", IMAGE, "--node-selector=a=b c"], "a node's label"),
        (["gpt", IMAGE, "--node-selector=a=b", "--node-selector=a=c"], "two values"),
        (["gpt", IMAGE, "--toleration=spot:noschedule"], "NoSchedule"),
        (["gpt", IMAGE, "--queue", "q" * 40 + "." + "q" * 40], "up to 63"),
        (["gpt", IMAGE, "--image-pull-secret=a,"], "small letters"),
        (["gpt", IMAGE, "--ephemeral-storage=50"], "with its unit"),
        (["gpt", IMAGE, "--env=AWS_REGION"], "NAME=VALUE"),
        (["gpt", IMAGE, "--env=A=1", "--env-from-secret=A=keys"], "two values"),
        (["gpt", IMAGE, "--env=TRAINER_OVERWRITE=1"], "as a flag"),
        (["gpt", IMAGE, "--env=JOB_COMPLETION_INDEX=0"], "itself"),
    ],
)
def test_what_would_fail_or_harm_in_a_job_is_refused(args, said, trainer, monkeypatch):
    monkeypatch.setenv("TRAINER_IMAGE", "cpu-lowmem")
    refusal = trainer("k8s", *args, status=2)
    assert said in refusal.err and not refusal.out


def test_resources_follow_the_settings(trainer):
    job = trainer("k8s", "gpt", IMAGE, *flags(memory_limit="3GiB", threads=4, processes=3)).out
    limits = container_of(job)["resources"]["limits"]
    assert limits == {"cpu": 12, "memory": "9Gi", "ephemeral-storage": "10Gi"}
    many = ["--image=trainer:cuda-datacenter", "--gpus=8", *flags(batch_size=2, grad_accum=2)]
    assert "stay idle" in trainer("k8s", "gpt", *many).err


def test_no_flag_of_a_job_hides_one_of_a_pipeline():
    theirs = {name for pipeline in PIPELINES.values() for name in pipeline.settings.spellings()}
    assert JobSettings.spellings() & theirs <= {"grace_period"}  # which means the same to both


@pytest.mark.parametrize(
    ("args", "claims"),
    [
        (STORED, []),
        ([*STORED, "--nodes=2", "--val-data=gs://bucket/val"], []),
        (["--extend=s3://bucket/run"], []),
        (["--out=az://bucket/run", "--preset=demo"], []),
        (["--out=s3://bucket/run"], ["trainer-data"]),
        (["--data=s3://bucket/books"], ["trainer-gpt-output"]),
        ([*STORED, "--data={path: /data/more, weight: 2}"], ["trainer-data"]),
        ([*STORED, "--resume=/output/old"], ["trainer-gpt-output"]),
        (["--data=/output/text", "--out=s3://bucket/run"], ["trainer-gpt-output"]),
        (["--extend=s3://bucket/run", "--data-claim=mine"], ["mine"]),
        ([*STORED, "--cache-claim=mine"], ["mine"]),
    ],
)
def test_a_job_has_only_the_claims_that_it_needs(args, claims, trainer):
    job = trainer("k8s", "gpt", IMAGE, *args)
    assert claims_of(job.out) == claims and "is mounted" not in job.err


def test_a_named_claim_is_mounted_and_warned_of_if_nothing_uses_it(trainer):
    job = trainer("k8s", "gpt", IMAGE, *STORED, "--data-claim=a", "--output-claim=b")
    assert claims_of(job.out) == ["a", "b"]
    assert "--data-claim is mounted" in job.err and "--output-claim is mounted" in job.err


@pytest.mark.parametrize(
    ("args", "warnings"),
    [
        ([], ["no keys", "will ask AWS"]),
        (["--env-from-secret=WANDB_API_KEY=keys", "--env=AWS_ENDPOINT_URL=http://a"], ["no keys"]),
        (["--service-account=trainer"], ["will ask AWS"]),
        (["--env=AWS_SKIP_SIGNATURE=true"], ["will ask AWS"]),
        (["--env-from-secret=AWS_SECRET_ACCESS_KEY=keys,AWS_ENDPOINT_URL=keys"], []),
        (["--env-from-secret=keys"], []),
    ],
)
def test_a_store_that_the_pod_cannot_reach_is_warned_of(args, warnings, trainer):
    job = trainer("k8s", "gpt", IMAGE, *STORED, *args)
    assert [said for said in ("no keys", "will ask AWS") if said in job.err] == warnings
    assert "callers" not in job.out + job.err and "127.0.0.1" not in job.out


@pytest.mark.parametrize(
    "given",
    [
        "--env=AWS_SECRET_ACCESS_KEY=hunter2",
        "--env=HTTPS_PROXY=http://me:hunter2@proxy",
        "--env=hunter2",
        "--env-from-secret=WANDB_API_KEY=hunter2/Z",
    ],
)
def test_a_key_on_the_command_line_is_refused_and_not_repeated(given, trainer):
    refusal = trainer("k8s", "gpt", IMAGE, given, status=2)
    assert "hunter2" not in refusal.err + refusal.out


def test_variables_come_from_secrets_and_flags(trainer):
    secrets = ["--env-from-secret=all,A=one", "--env-from-secret=HF_TOKEN=two:hub"]
    plain = ["--env=NO_PROXY=a,b", "--env=NOTE=$(A)=[1]"]
    job = trainer("k8s", "gpt", IMAGE, *secrets, *plain, "--hf-secret=unused")
    assert container_of(job.out)["envFrom"] == [{"secretRef": {"name": "all"}}]
    assert {
        "A": {"name": "one", "key": "A"},
        "HF_TOKEN": {"name": "two", "key": "hub"},
        "NO_PROXY": "a,b",
        "NOTE": "$$(A)=[1]",
    }.items() <= variables_of(job.out).items()
    assert job.out.count("HF_TOKEN") == 1 and "--hf-secret is ignored" in job.err
    assert variables_of(trainer("k8s", "gpt", IMAGE, plain[0]).out)["NO_PROXY"] == "a,b"


def test_wandb_gets_its_key(trainer):
    def key(*args):
        job = trainer("k8s", "gpt", IMAGE, *args)
        return variables_of(job.out).get("WANDB_API_KEY"), "is ignored" in job.err

    assert key("--report-to=wandb") == ({"name": "wandb", "key": "token", "optional": True}, False)
    assert key("--report-to=wandb", "--wandb-secret=a") == ({"name": "a", "key": "token"}, False)
    assert key("--wandb-secret=a") == (None, True)


def test_a_job_is_placed_as_its_flags_say(trainer):
    text = trainer("k8s", "gpt", "--image=trainer:cuda-consumer", "--nodes=2", *PLACEMENT).out
    job, pod = job_of(text), pod_of(text)
    assert (pod["runtimeClassName"], pod["serviceAccountName"]) == ("nvidia", "trainer")
    assert pod["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64", "spot": "true"}
    assert pod["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Exists"},
        {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
        {"key": "gpu", "operator": "Exists", "effect": "NoExecute"},
    ]
    assert job["spec"]["suspend"] is True and text.count("queue-name") == 1
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team.a"


def test_a_pod_asks_for_workload_identity_where_azure_needs_that(trainer):
    for scheme in ("az", "s3"):
        job = trainer("k8s", "gpt", IMAGE, f"--out={scheme}://a/run", "--service-account=a")
        labels = job_of(job.out)["spec"]["template"]["metadata"]["labels"]
        assert labels.get("azure.workload.identity/use") == {"az": "true"}.get(scheme)


@pytest.mark.parametrize(
    ("args", "size", "is_assumed"),
    [
        ("gpt", "10Gi", False),
        ("gpt --out s3://a/run --layers 12 --heads 12 --width 768", "20Gi", False),
        ("gpt --out s3://a/run --time-budget 8h", "38Gi", True),
        ("lora --preset offload --quantize-base none", "29Gi", False),
        ("lora --preset offload --quantize-base none --rank 8 --out s3://a/run", "33Gi", False),
        ("lora --model /data/llama-8b --quantize-base int8", "18Gi", False),
        ("lora --model mistralai/Mixtral-8x7B-v0.1", "141Gi", False),
        ("lora --model Qwen/Qwen3-30B-A3B", "80Gi", False),
        ("lora --model microsoft/phi-4", "20Gi", True),
        ("sft --model /data/mine", "10Gi", False),
        ("sft --model s3://a/qwen-4b/model", "25Gi", False),
        ("sft --model Qwen/Qwen3-4B --out s3://a/run --keep-checkpoints 1", "154Gi", False),
        ("sft --extend s3://a/run --keep-checkpoints 1", "154Gi", True),
        ("sft --model microsoft/phi-4 --cache-claim a", "2Gi", False),
        ("sft --model microsoft/phi-4 --ephemeral-storage 1.5Gi", "1536Mi", False),
    ],
)
def test_a_pod_reserves_disk_for_what_it_will_hold(args, size, is_assumed, trainer):
    job = trainer("k8s", *args.split(), IMAGE)
    resources = container_of(job.out)["resources"]
    assert resources["requests"] == resources["limits"]
    assert resources["limits"]["ephemeral-storage"] == size
    assert ("pass --ephemeral-storage" in job.err) == is_assumed


@pytest.fixture
def in_pod(trainer, tmp_path, monkeypatch):
    """Sets the variable that a Job of that size gives its pod, with `tmp_path` as its root."""

    def enter(size):
        text = trainer("k8s", "gpt", IMAGE, "--ephemeral-storage", size).out
        limit = variables_of(text)["TRAINER_POD_DISK"].replace(":/", f":{tmp_path}/pod/")
        monkeypatch.setenv("TRAINER_POD_DISK", limit)
        (cache := tmp_path / "pod/cache").mkdir(parents=True, exist_ok=True)
        return cache

    return enter


def test_a_pod_evicted_for_its_own_disk_fails_the_job(
    in_pod, gpt, stop_at_check, trainer, tmp_path
):
    (download := in_pod("4MiB") / "download").write_bytes(bytes(3 << 20))
    download.with_name("link").hardlink_to(download)
    assert "TRAINER_POD_DISK" not in gpt(stop=stop_at_check(60), status=75).err
    download.write_bytes(bytes(5 << 20))
    assert "more --ephemeral-storage" in gpt(stop=stop_at_check(20), status=2).err
    in_pod("8MiB")
    gpt(stop=stop_at_check(20), status=75)
    first = job_of(trainer("k8s", "gpt", IMAGE).out)["spec"]["podFailurePolicy"]["rules"][0]
    assert (first["action"], first["onExitCodes"]["values"]) == ("FailJob", [2])


def test_so_does_one_evicted_before_it_trains(in_pod, out, tmp_path):
    (in_pod("1MiB") / "download").write_bytes(bytes(2 << 20))
    (log := tmp_path / "log").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINER_TERMINATION_LOG", str(log))
        patch.setenv("TRAINER_MISSPELT", "1")  # its warning shows that the command has begun
        process = spawn("gpt", "--preset=demo", "--out", out)
    process.stderr.readline()
    process.terminate()
    assert "more --ephemeral-storage" in process.communicate()[1]
    assert process.returncode == json.loads(log.read_text())["exit_status"] == 2


def test_checkpoints_that_would_pass_the_limit_are_refused_before_step_1(in_pod, gpt):
    run = in_pod("1MiB") / "runs/one"
    assert "disk is full" in gpt(out=run, n_embd=256, status=1).err and not logged_steps(run)


def test_the_last_status_goes_to_the_termination_log(
    gpt, out, stop_at_check, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINER_TERMINATION_LOG", str(log := tmp_path / "termination-log"))
    gpt(stop=stop_at_check(60), status=75)
    said = json.loads(log.read_text())
    assert (said["status"], said["checkpoint_step"]) == ("stopped", manifest(out)["step"])
    gpt()
    assert json.loads(log.read_text())["val_loss"] == manifest(out)["result"]["val_loss"]
    gpt("--" + "é" * 5000, status=2)
    assert json.loads(log.read_text())["status"] == "refused" and log.stat().st_size <= 4096


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a private API server whose namespace enforces the restricted level."""
    home = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (home / "tokens").write_text("token,admin,1,system:masters\n")
    key = home / "key.pem"
    subprocess.run([program("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    etcd = [program("etcd"), f"--data-dir={home}/etcd", f"--listen-peer-urls=http://{peer}"]
    etcd += [f"--{role}-client-urls=http://{store}" for role in ("listen", "advertise")]
    api = [program("kube-apiserver"), f"--etcd-servers=http://{store}", f"--cert-dir={home}"]
    api += ["--bind-address=127.0.0.1", f"--secure-port={port.split(':')[1]}"]
    api += [f"--token-auth-file={home}/tokens", "--service-account-issuer=test"]
    api += [f"--service-account-{key_kind}-file={key}" for key_kind in ("key", "signing-key")]
    api += ["--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"]
    api += ["--advertise-address=127.0.0.1", "--service-cluster-ip-range=192.0.2.0/24"]
    client = [
        program("kubectl"),
        f"--server=https://{port}",
        "--token=token",
        "--warnings-as-errors",
    ]
    client += [f"--certificate-authority={home}/apiserver.crt"]

    def call(*args, given=None):
        variables = {"HOME": str(home)}
        return subprocess.run(
            [*client, *args], input=given, env=variables, capture_output=True, text=True
        )

    servers = [subprocess.Popen(argv, stderr=subprocess.DEVNULL) for argv in (etcd, api)]
    try:
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        wait_for(lambda: call("label", "namespace", "default", *levels).returncode == 0, servers[1])
        yield call
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.mark.cluster
def test_an_api_server_accepts_every_manifest(kubectl, trainer):
    texts = [path.read_text() for path in (ROOT / "configs/kubernetes").glob("*.yaml")]
    for args in (
        ["continual", IMAGE, "--preset=demo", "--nodes=3", "--processes=2", "--name", "y" * 52],
        [
            "instruct",
            IMAGE,
            "--model=/data/base",
            "--name=y",
            "--data-claim=1e3",
            "--memory=1500MB",
        ],
        ["lora", "newton", "--image=trainer:cuda-consumer", "--device=cpu", "--namespace=default"],
        ["gpt", IMAGE, *STORED, *PLACEMENT, "--env-from-secret=all,A=one:key.json", "--nodes=2"],
        ["gpt", IMAGE, "--out=az://a/run", "--service-account=0x1f", "--report-to=wandb"],
    ):
        texts.append(trainer("k8s", *args).out)
    for text in texts:
        answer = kubectl("apply", "--dry-run=server", "--filename=-", given=text)
        assert answer.returncode == 0, answer.stderr
    lax = texts[0].replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true")
    assert "restricted" in kubectl("apply", "--dry-run=server", "--filename=-", given=lax).stderr


@pytest.mark.cluster
def test_an_api_server_reads_each_text_as_it_was_given(kubectl, trainer):
    labels = {text or "empty": text for text in NOT_TEXT}
    texts = [*NOT_TEXT, "~", "+1", "-.5", ".inf", "a: b # c", "<<", "é\n- x"]
    args = [f"--env=V{index}={text}" for index, text in enumerate(texts)]
    for key, text in labels.items():
        args += [f"--node-selector={key}={text}", f"--toleration={key}={text}"]
    given = trainer("k8s", "gpt", IMAGE, *args).out
    answer = kubectl("apply", "--dry-run=server", "--filename=-", "--output=json", given=given)
    assert answer.returncode == 0, answer.stderr
    pod = json.loads(answer.stdout)["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == labels
    assert {entry["key"]: entry.get("value", "") for entry in pod["tolerations"]} == labels
    variables = {entry["name"]: entry.get("value", "") for entry in pod["containers"][0]["env"]}
    assert [variables[f"V{index}"] for index in range(len(texts))] == texts


@pytest.fixture
def podman(tmp_path):
    """Runs podman with a store of its own. It needs version 5, since 4 silently skips a Job."""
    engine = container_engine()
    own = program("podman")
    if int(subprocess.check_output([own, "--version"], text=True).split()[-1].split(".")[0]) < 5:
        missing("needs podman 5: put its folder in TEST_PROGRAMS")
    with tempfile.TemporaryDirectory() as state:  # short, since sockets go there
        line = [own, f"--root={state}/root", f"--runroot={state}/run", f"--tmpdir={state}/tmp"]
        line += [f"--runtime={program('runc')}", "--cgroup-manager=cgroupfs"]

        def call(*args, **options):
            ran = subprocess.run(
                [*line, *map(str, args)], capture_output=True, text=True, **options
            )
            assert ran.returncode == 0, ran.stderr
            return ran.stdout.strip()

        try:
            with subprocess.Popen(
                [engine, "save", "trainer:cpu-lowmem"], stdout=subprocess.PIPE
            ) as saved:
                call("load", stdin=saved.stdout)
            yield call
        finally:
            call("pod", "rm", "--all", "--force", "--time=0")
            subprocess.run(["umount", f"{state}/root/overlay"], capture_output=True)


@pytest.mark.image
def test_the_job_trains_and_resumes_on_its_volume(podman, trainer, data, tmp_path):
    settings = flags(**TINY | {"max_steps": 400, "eval_interval": 200, "save_interval": 100})
    volumes = {}
    for name in ("trainer-data", "job-output", "straight-output"):
        podman("volume", "create", name)
        volumes[name] = Path(podman("volume", "inspect", name, "--format={{.Mountpoint}}"))
    shutil.copytree(data, volumes["trainer-data"], dirs_exist_ok=True)
    volumes["trainer-data"].chmod(0o755)

    def play(name):
        (path := tmp_path / "job.yaml").write_text(
            trainer("k8s", "gpt", *settings, IMAGE, "--name", name).out
        )
        podman("kube", "play", "--replace", "--network=none", path)
        return f"{name}-pod-trainer"

    container, out = play("job"), volumes["job-output"]
    running = SimpleNamespace(poll=lambda: None)
    wait_for(lambda: logged_steps(out) >= 10, running, seconds=60)
    podman("stop", container)
    assert (podman("wait", container), manifest(out)["status"]) == ("75", "stopped")
    assert [podman("wait", play(name)) for name in ("job", "straight")] == ["0", "0"]
    assert outcome(out) == outcome(volumes["straight-output"])
    assert "resume" in (out / "events.jsonl").read_text()
