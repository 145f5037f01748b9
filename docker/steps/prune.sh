#!/bin/sh
# Deletes from a site-packages folder what never runs, and compiles what does.
set -eu
cd "$1"

find . -type d -name tests -prune -exec rm -r {} +
find . -type f -name '*.pyi' -delete
rm -rf torch/test torch/bin/test_* torch/bin/*Test torch/bin/*_test torch/bin/protoc* \
    torch/lib/lib*_test.so torch/lib/libbackend_with_compiler.so torch/lib/libaoti_custom_ops.so
# Its network clients. All of pyarrow links to the other libraries, by their names with one number.
rm -rf pyarrow/include pyarrow/src pyarrow/*flight* pyarrow/libarrow_s3* pyarrow/_s3fs* \
    pyarrow/libarrow_gcs* pyarrow/_gcsfs* pyarrow/libarrow_azure* pyarrow/_azurefs* \
    pyarrow/libarrow_python*.so pyarrow/libarrow_python*.so.*.*
rm -rf tensorboard_data_server/bin # without it, as on arm64, the viewer reads events in Python
# Only these: strip can damage a library whose headers auditwheel has rewritten.
strip --strip-unneeded torch/lib/libtorch_cpu.so torch/lib/libtorch_python.so \
    pyarrow/lib*.so.* hf_xet/*.so tokenizers/*.so obstore/*.so python_calamine/*.so regex/*.so \
    safetensors/*.so xxhash/*.so yaml/*.so
cuda=$(sed -n "s/^cuda.* = '\([0-9]*\)\.\([0-9]*\)'/\1\2/p" torch/version.py)
if [ -z "$cuda" ]; then
    rm -rf torch/include # only a compiler reads them
elif [ -d bitsandbytes ]; then
    test -f "bitsandbytes/libbitsandbytes_cuda$cuda.so"
    find bitsandbytes -name 'libbitsandbytes_*' ! -name '*_cpu.so' ! -name "*_cuda$cuda.so" -delete
fi

# The root may be read-only, so bytecode cannot be cached later. These go without: a run imports
# one of the hundreds of model families, and next to nothing of the rest.
seldom='transformers/models/(?!auto/)\w+/(?!__init__)|transformers/(cli|exporters|pipelines)/|trl/'
seldom="$seldom|pip/|setuptools/|pygments/lexers/|numpy/(distutils|f2py)/|torch/testing/_internal/"
seldom="$seldom|sympy/(combinatorics|physics|stats|parsing/autolev)/|networkx/algorithms/"
# A few files are for a newer Python, and fail.
python3 -m compileall -qq --invalidation-mode checked-hash -x "^$PWD/($seldom)" "$PWD" || true
test -d torch/__pycache__

# On each architecture, what was pruned and stripped must still load.
../../../bin/python -P -c 'import hf_xet, obstore, pyarrow.dataset, pyarrow.parquet, tokenizers, torch
import python_calamine, regex, safetensors, xxhash, yaml._yaml'
