name: images

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read
  packages: write

concurrency:
  group: images-${{ github.ref }}

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        name: [cpu-lowmem, cuda-consumer, cuda-datacenter]
    env:
      NAME: ${{ matrix.name }}
      REGISTRY: ${{ vars.REGISTRY || 'ghcr.io' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room, as a CUDA build holds its packages twice
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build
        run: docker/build.sh "$NAME"
      - name: Train in it
        run: docker run --rm --network none "trainer:$NAME" gpt --preset demo --max-steps 20 --device cpu
      - name: Publish as NAME, and as NAME-COMMIT or NAME-TAG
        env:
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
          VERSION: ${{ github.ref_type == 'tag' && github.ref_name || github.sha }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          repository=$REGISTRY/${GITHUB_REPOSITORY,,}
          for tag in "$NAME-$VERSION" "$NAME"; do
              docker tag "trainer:$NAME" "$repository:$tag"
              docker push "$repository:$tag"
          done
