# Generated from api/disagg_api/spec by `python -m disagg_operator.codegen`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: disaggdeployments.serving.disagg.dev
spec:
  group: serving.disagg.dev
  scope: Namespaced
  names:
    kind: DisaggDeployment
    plural: disaggdeployments
    singular: disaggdeployment
    shortNames:
    - dd
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.name
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Prefill
      type: integer
      jsonPath: .status.prefill.readyReplicas
      priority: 0
    - name: Decode
      type: integer
      jsonPath: .status.decode.readyReplicas
      priority: 0
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Revision
      type: string
      jsonPath: .status.revision
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: One model, served by prefill workers, decode workers and a router.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: One model, served by prefill workers, decode workers and a router.
            required:
            - model
            type: object
            properties:
              model:
                description: The model to serve.
                required:
                - name
                type: object
                properties:
                  name:
                    description: A Hugging Face hub id, or a folder with config.json, a tokenizer and
                      safetensors files. The folder may be in an object store, as `s3://`, `gs://`, `az://`
                      or `abfss://`.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The hub branch, tag or commit. Default: main.'
                  servedName:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The name that clients put in `model`. Default: `name`.'
                  dtype:
                    description: The precision of the weights that are not quantized. `auto` keeps the
                      checkpoint's, except that on the CPU float16 becomes float32, or bfloat16 in a quantized
                      model. Quantized weights stay packed.
                    enum:
                    - auto
                    - bfloat16
                    - float32
                    type: string
                    default: auto
                  quantization:
                    description: '`int8` rounds a plain checkpoint''s weights as they load, with a scale
                      for each output, for faster decode in half the memory. It changes the model''s answers
                      a little. CPU only.'
                    enum:
                    - none
                    - int8
                    type: string
                    default: none
                  adapters:
                    items:
                      description: A LoRA adapter of the model, as PEFT saves it.
                      required:
                      - name
                      - path
                      type: object
                      properties:
                        name:
                          description: The name that clients put in `model` to use it.
                          maxLength: 256
                          minLength: 1
                          type: string
                        path:
                          description: A hub id, or a folder with adapter_config.json and adapter_model.safetensors.
                            As for `model.name`, the folder may be in an object store.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        revision:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: 'The hub branch, tag or commit. Default: main.'
                    maxItems: 512
                    type: array
                    description: LoRA adapters, which requests choose by `model`. Giving a list, even
                      an empty one, makes workers keep room for them. After that, a change to the list
                      restarts no worker.
                  tokenSecret:
                    description: On a cluster, the Secret that holds a hub token, for a gated or private
                      model.
                    required:
                    - name
                    type: object
                    properties:
                      name:
                        description: A Secret in the deployment's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key of the token in that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                        default: token
                  cache:
                    description: 'On a cluster, the volume at /models, which keeps downloads. Default:
                      one for each pod.'
                    required:
                    - claimName
                    type: object
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim that all pods can mount. `model.name` may
                          be a folder on it.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                  volume:
                    description: On a cluster with no `model.cache`, the volume that each worker pod downloads
                      into.
                    required:
                    - size
                    type: object
                    properties:
                      size:
                        description: Room for the whole checkpoint and any drafter, such as `150Gi`. Without
                          `model.volume`, a pod requests 10Gi, or 20Gi if it has GPUs.
                        pattern: ^[1-9][0-9]{0,5}[MGT]i?$
                        type: string
                      storageClassName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: 'Gives each pod a claim of this class, which is deleted with it.
                          Default: the node''s disk.'
                  image:
                    maxLength: 512
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_.:/@]*$
                    type: string
                    description: On a cluster, an OCI image with the model's files, mounted at /weights.
                      `model.name` is then that folder, or one below it.
              engine:
                description: Settings for both roles.
                type: object
                properties:
                  device:
                    description: Under `disagg serve`, `auto` is cuda if the machine has a GPU that torch
                      can use. Elsewhere it is cuda for a role with several ranks or whose template asks
                      for a GPU, and else cpu.
                    enum:
                    - auto
                    - cpu
                    - cuda
                    type: string
                    default: auto
                  kernels:
                    description: '`auto` is `triton` on cuda. On the CPU it is `cpu` if that library was
                      built, and logs if not. `reference` is plain torch. `triton` on the CPU is interpreted,
                      slowly, for checking.'
                    enum:
                    - auto
                    - cpu
                    - reference
                    - triton
                    type: string
                    default: auto
                  disabledLibraries:
                    description: Libraries whose GPU kernels are not to be tried, named as in `/status`.
                      Without `cublas`, quantized weights stay on our own kernel.
                    items:
                      enum:
                      - flashinfer
                      - cudnn
                      - flash-attention
                      - cublas
                      type: string
                    maxItems: 4
                    type: array
                    default: []
                  threads:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: 'Compute threads in a CPU worker, which a pod''s ranks divide. Default:
                      the cores that it may use.'
                  maxSeqLen:
                    maximum: 1073741824
                    minimum: 2
                    type: integer
                    description: 'The longest prompt plus answer. Default: the model''s limit, or the
                      pool''s if that is less.'
                  maxBatchSize:
                    description: Requests that a worker runs at once, over all its ranks.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 64
                  maxTransfers:
                    description: Hand-offs that a decode worker has queued at prefill or under way, apart
                      from its batch.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 32
                  maxBatchTokens:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: 'The most tokens computed in one step; fewer if they would take over
                      a second (down to 256) or a quarter of `stallTimeout`. Longer prompts are computed
                      in chunks. Default: 8192 for prefill workers on GPUs, and otherwise 2048.'
                  timeBetweenTokens:
                    maxLength: 16
                    type: string
                    description: 'The target for a step with running streams, which takes only as much
                      of prompts as fits in it. Default: 1.7 times such a step with no prompt. It is less
                      for a large batch, and more while short prompts queue.'
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  chunking:
                    description: 'How prompts share a step: one after another in their fair order, or
                      in equal numbers of tokens.'
                    enum:
                    - firstCome
                    - equalShare
                    type: string
                    default: firstCome
                  admission:
                    description: '`preempt` fills the pool, and pauses a request when it runs out. `reserve`
                      starts a request only when blocks for its whole `max_tokens` are free, so none is
                      ever paused.'
                    enum:
                    - preempt
                    - reserve
                    type: string
                    default: preempt
                  overlap:
                    description: Plan and launch each step while the one before it still runs. It changes
                      no token.
                    type: boolean
                    default: true
                  kvCache:
                    description: The pool of KV blocks in each worker.
                    type: object
                    properties:
                      blockSize:
                        enum:
                        - 8
                        - 16
                        - 32
                        - 64
                        - 128
                        - 256
                        type: integer
                        description: 'Tokens in a block. Default: 16, or 32 for MLA on a GPU, or the least
                          that the model can use. The roles may differ, but equal sizes hand off without
                          a copy. Recurrent state needs 16.'
                      dtype:
                        description: The precision of cached keys and values. `auto` follows the model.
                          `fp8` is E4M3, with the checkpoint's scales if it has any.
                        enum:
                        - auto
                        - bfloat16
                        - float32
                        - fp8
                        type: string
                        default: auto
                      memoryFraction:
                        description: The most that the pool takes of the memory that is left once the
                          weights are loaded.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        default: 0.85
                        minimum: 0
                      maxTokens:
                        maximum: 1073741824
                        minimum: 16
                        type: integer
                        description: 'The pool''s size, or each rank''s with `attentionData`. Default
                          on a GPU: all that `memoryFraction` allows. On the CPU: 32768, or the longest
                          sequence if that is more.'
                      prefixReuse:
                        description: Keep the blocks of finished requests for later prompts that start
                          the same way.
                        type: boolean
                        default: true
                      hostTokens:
                        description: The size of a tier in host memory, or each rank's with `attentionData`.
                          Blocks that the pool evicts are saved there, and restored for a prompt that
                          starts with them. 0 is no tier.
                        maximum: 16777216
                        minimum: 0
                        type: integer
                        default: 0
                      disk:
                        description: A tier on disk, which outlasts its worker. Workers that see one folder
                          share its blocks.
                        type: object
                        properties:
                          path:
                            maxLength: 1024
                            type: string
                            description: 'An absolute path. The blocks go in a folder `disagg-kv` there,
                              and nothing else is touched. Default: `/kv-cache`, with `claimName`.'
                            pattern: ^/
                          claimName:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                            description: On a cluster, a PersistentVolumeClaim that the operator mounts
                              at `path` in every worker.
                          maxSize:
                            description: The most that all the workers on the folder keep there together,
                              in `Mi`, `Gi` or `Ti`. The least recently used blocks go first.
                            maxLength: 8
                            pattern: ^([1-9][0-9]{0,5})(Mi|Gi|Ti)$
                            type: string
                            default: 20Gi
                          maxDelay:
                            description: How far a read may fall behind computing the same tokens, before
                              they are computed.
                            maxLength: 16
                            type: string
                            default: 250ms
                            x-kubernetes-validations:
                            - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                              message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                    default: {}
                  cudaGraphs:
                    description: With the `triton` kernels, decode steps are recorded at start-up and
                      replayed.
                    type: object
                    properties:
                      enabled:
                        description: Without graphs, every kernel of every step is launched from Python.
                        type: boolean
                        default: true
                      batchSizes:
                        items:
                          maximum: 4096
                          minimum: 1
                          type: integer
                        maxItems: 128
                        minItems: 1
                        type: array
                        description: 'A step is padded to the next of these sizes, and one beyond them
                          all uses no graph. Default: 1, 2, 4, multiples of 8 up to 128 and of 64 beyond,
                          and `maxBatchSize`.'
                    default: {}
                  speculation:
                    description: Speculative decoding.
                    type: object
                    properties:
                      method:
                        description: 'The drafter: the model''s own MTP layers, an EAGLE3 head, a small
                          model, or n-gram lookup.'
                        enum:
                        - none
                        - mtp
                        - eagle3
                        - draft
                        - ngram
                        type: string
                        default: none
                      draftTokens:
                        description: The most tokens to draft in each step.
                        maximum: 16
                        minimum: 1
                        type: integer
                        default: 3
                      model:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The hub id or folder of the EAGLE3 head or the small model.
                      revision:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: 'Its hub branch, tag or commit. Default: main.'
                      acceptance:
                        description: How drafts are verified. `exact` changes no token. `rejection` keeps
                          the distribution, but not a seed's tokens. `relaxed` is lossy.
                        enum:
                        - exact
                        - rejection
                        - relaxed
                        type: string
                        default: exact
                      ngram:
                        description: Drafts are what followed the sequence's last tokens when they occurred
                          before.
                        type: object
                        properties:
                          minMatch:
                            description: The fewest last tokens that must have occurred before. Such a
                              match gives one draft, and each further matching token one more. Just after
                              an edit to a copy, one token is enough.
                            maximum: 16
                            minimum: 1
                            type: integer
                            default: 3
                          maxMatch:
                            description: Among earlier places, the longest match wins, counted up to this
                              many tokens. A match of this length gives all `draftTokens`.
                            maximum: 64
                            minimum: 1
                            type: integer
                            default: 8
                        default: {}
                      relaxed:
                        description: While the model thinks, a draft also passes if it is nearly the likeliest
                          token.
                        type: object
                        properties:
                          topK:
                            description: A draft must be among this many likeliest tokens.
                            maximum: 1024
                            minimum: 1
                            type: integer
                            default: 10
                          delta:
                            description: Its probability may be this much below the likeliest token's.
                            maximum: 1
                            minimum: 0
                            type: number
                            default: 0.6
                          beginThinkingToken:
                            maximum: 1073741824
                            minimum: 0
                            type: integer
                            description: The id of the token that opens the thinking phase, such as 128798
                              in DeepSeek-R1.
                          endThinkingToken:
                            maximum: 1073741824
                            minimum: 0
                            type: integer
                            description: The id of the token that closes it, such as 128799 in DeepSeek-R1.
                        default: {}
                    default: {}
                  lora:
                    description: The memory that a worker keeps for adapters, if `model.adapters` is given.
                    type: object
                    properties:
                      maxRank:
                        description: The largest rank that an adapter may have.
                        maximum: 512
                        minimum: 1
                        type: integer
                        default: 64
                      slots:
                        description: Adapters that a worker holds at once, and so the most in one batch.
                          The one least recently used makes room for another.
                        maximum: 256
                        minimum: 1
                        type: integer
                        default: 8
                    default: {}
                  batchGate:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: 'For benchmarks: a decode worker holds its first step until this many
                      requests have their prompts'' KV, and again whenever it has run empty.'
                  transport:
                    description: What carries the KV cache. `auto` is `ucx`, or `tcp` with a warning where
                      UCX is not installed. `nixl` needs that extra.
                    enum:
                    - auto
                    - ucx
                    - nixl
                    - tcp
                    type: string
                    default: auto
                  stallTimeout:
                    description: A worker with work and no progress for this long fails its requests and
                      its liveness.
                    maxLength: 16
                    type: string
                    default: 60s
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  loadTimeout:
                    description: A starting worker whose progress text stays the same for this long exits.
                      The wait for a group's other pods does not count.
                    maxLength: 16
                    type: string
                    default: 15m
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  drainTimeout:
                    description: After SIGTERM, how long a worker goes on with its requests before it
                      gives them back. From half of this time, begun answers move to workers that have
                      room.
                    maxLength: 16
                    type: string
                    default: 20s
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  maxDrainTimeout:
                    description: On a cluster, how long after SIGTERM a worker stays for the begun answers
                      that no other worker could take.
                    maxLength: 16
                    type: string
                    default: 1h
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                default: {}
              prefill:
                description: The workers that compute prompts.
                type: object
                properties:
                  replicas:
                    description: Workers. With 0 for prefill, decode workers compute their own prompts.
                      On a cluster, the role's scaler starts at this number, and is set to it again whenever
                      it changes.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 1
                  parallel:
                    description: How one worker's model is spread over ranks.
                    type: object
                    properties:
                      tensor:
                        description: Ranks that share each layer, one for each GPU.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      pipeline:
                        description: Stages that share out the layers. Each has `tensor` ranks.
                        maximum: 64
                        minimum: 1
                        type: integer
                        default: 1
                      expert:
                        description: Groups that those ranks form to share out the experts. Must divide
                          `tensor`.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      attentionData:
                        description: Give each rank whole requests for attention, and not a share of the
                          heads.
                        type: boolean
                        default: false
                      shardedEmbedding:
                        description: Divide the embedding among the ranks. Otherwise each has all of it,
                          and saves one sum.
                        type: boolean
                        default: true
                    default: {}
                  nodes:
                    description: Pods in a worker's LeaderWorkerSet group. Must divide its ranks, `parallel.tensor`
                      times `parallel.pipeline`.
                    maximum: 128
                    minimum: 1
                    type: integer
                    default: 1
                  engine:
                    description: Overrides `spec.engine` for this role, field by field.
                    type: object
                    properties:
                      device:
                        description: Under `disagg serve`, `auto` is cuda if the machine has a GPU that
                          torch can use. Elsewhere it is cuda for a role with several ranks or whose template
                          asks for a GPU, and else cpu.
                        enum:
                        - auto
                        - cpu
                        - cuda
                        type: string
                      kernels:
                        description: '`auto` is `triton` on cuda. On the CPU it is `cpu` if that library
                          was built, and logs if not. `reference` is plain torch. `triton` on the CPU
                          is interpreted, slowly, for checking.'
                        enum:
                        - auto
                        - cpu
                        - reference
                        - triton
                        type: string
                      disabledLibraries:
                        description: Libraries whose GPU kernels are not to be tried, named as in `/status`.
                          Without `cublas`, quantized weights stay on our own kernel.
                        items:
                          enum:
                          - flashinfer
                          - cudnn
                          - flash-attention
                          - cublas
                          type: string
                        maxItems: 4
                        type: array
                      threads:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: 'Compute threads in a CPU worker, which a pod''s ranks divide. Default:
                          the cores that it may use.'
                      maxSeqLen:
                        maximum: 1073741824
                        minimum: 2
                        type: integer
                        description: 'The longest prompt plus answer. Default: the model''s limit, or
                          the pool''s if that is less.'
                      maxBatchSize:
                        description: Requests that a worker runs at once, over all its ranks.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      maxTransfers:
                        description: Hand-offs that a decode worker has queued at prefill or under way,
                          apart from its batch.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      maxBatchTokens:
                        maximum: 1048576
                        minimum: 1
                        type: integer
                        description: 'The most tokens computed in one step; fewer if they would take over
                          a second (down to 256) or a quarter of `stallTimeout`. Longer prompts are computed
                          in chunks. Default: 8192 for prefill workers on GPUs, and otherwise 2048.'
                      timeBetweenTokens:
                        maxLength: 16
                        type: string
                        description: 'The target for a step with running streams, which takes only as
                          much of prompts as fits in it. Default: 1.7 times such a step with no prompt.
                          It is less for a large batch, and more while short prompts queue.'
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      chunking:
                        description: 'How prompts share a step: one after another in their fair order,
                          or in equal numbers of tokens.'
                        enum:
                        - firstCome
                        - equalShare
                        type: string
                      admission:
                        description: '`preempt` fills the pool, and pauses a request when it runs out.
                          `reserve` starts a request only when blocks for its whole `max_tokens` are free,
                          so none is ever paused.'
                        enum:
                        - preempt
                        - reserve
                        type: string
                      overlap:
                        description: Plan and launch each step while the one before it still runs. It
                          changes no token.
                        type: boolean
                      kvCache:
                        description: The pool of KV blocks in each worker.
                        type: object
                        properties:
                          blockSize:
                            enum:
                            - 8
                            - 16
                            - 32
                            - 64
                            - 128
                            - 256
                            type: integer
                            description: 'Tokens in a block. Default: 16, or 32 for MLA on a GPU, or the
                              least that the model can use. The roles may differ, but equal sizes hand
                              off without a copy. Recurrent state needs 16.'
                          dtype:
                            description: The precision of cached keys and values. `auto` follows the model.
                              `fp8` is E4M3, with the checkpoint's scales if it has any.
                            enum:
                            - auto
                            - bfloat16
                            - float32
                            - fp8
                            type: string
                          memoryFraction:
                            description: The most that the pool takes of the memory that is left once
                              the weights are loaded.
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          maxTokens:
                            maximum: 1073741824
                            minimum: 16
                            type: integer
                            description: 'The pool''s size, or each rank''s with `attentionData`. Default
                              on a GPU: all that `memoryFraction` allows. On the CPU: 32768, or the longest
                              sequence if that is more.'
                          prefixReuse:
                            description: Keep the blocks of finished requests for later prompts that start
                              the same way.
                            type: boolean
                          hostTokens:
                            description: The size of a tier in host memory, or each rank's with `attentionData`.
                              Blocks that the pool evicts are saved there, and restored for a prompt that
                              starts with them. 0 is no tier.
                            maximum: 16777216
                            minimum: 0
                            type: integer
                          disk:
                            description: A tier on disk, which outlasts its worker. Workers that see one
                              folder share its blocks.
                            type: object
                            properties:
                              path:
                                maxLength: 1024
                                type: string
                                description: 'An absolute path. The blocks go in a folder `disagg-kv`
                                  there, and nothing else is touched. Default: `/kv-cache`, with `claimName`.'
                                pattern: ^/
                              claimName:
                                maxLength: 253
                                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                                type: string
                                description: On a cluster, a PersistentVolumeClaim that the operator mounts
                                  at `path` in every worker.
                              maxSize:
                                description: The most that all the workers on the folder keep there together,
                                  in `Mi`, `Gi` or `Ti`. The least recently used blocks go first.
                                maxLength: 8
                                pattern: ^([1-9][0-9]{0,5})(Mi|Gi|Ti)$
                                type: string
                              maxDelay:
                                description: How far a read may fall behind computing the same tokens,
                                  before they are computed.
                                maxLength: 16
                                type: string
                                x-kubernetes-validations:
                                - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') &&
                                    self.matches('[1-9]')
                                  message: write a positive number and a unit, such as 500ms, 60s, 5m
                                    or 1h
                      cudaGraphs:
                        description: With the `triton` kernels, decode steps are recorded at start-up
                          and replayed.
                        type: object
                        properties:
                          enabled:
                            description: Without graphs, every kernel of every step is launched from Python.
                            type: boolean
                          batchSizes:
                            items:
                              maximum: 4096
                              minimum: 1
                              type: integer
                            maxItems: 128
                            minItems: 1
                            type: array
                            description: 'A step is padded to the next of these sizes, and one beyond
                              them all uses no graph. Default: 1, 2, 4, multiples of 8 up to 128 and of
                              64 beyond, and `maxBatchSize`.'
                      speculation:
                        description: Speculative decoding.
                        type: object
                        properties:
                          method:
                            description: 'The drafter: the model''s own MTP layers, an EAGLE3 head, a
                              small model, or n-gram lookup.'
                            enum:
                            - none
                            - mtp
                            - eagle3
                            - draft
                            - ngram
                            type: string
                          draftTokens:
                            description: The most tokens to draft in each step.
                            maximum: 16
                            minimum: 1
                            type: integer
                          model:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: The hub id or folder of the EAGLE3 head or the small model.
                          revision:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: 'Its hub branch, tag or commit. Default: main.'
                          acceptance:
                            description: How drafts are verified. `exact` changes no token. `rejection`
                              keeps the distribution, but not a seed's tokens. `relaxed` is lossy.
                            enum:
                            - exact
                            - rejection
                            - relaxed
                            type: string
                          ngram:
                            description: Drafts are what followed the sequence's last tokens when they
                              occurred before.
                            type: object
                            properties:
                              minMatch:
                                description: The fewest last tokens that must have occurred before. Such
                                  a match gives one draft, and each further matching token one more. Just
                                  after an edit to a copy, one token is enough.
                                maximum: 16
                                minimum: 1
                                type: integer
                              maxMatch:
                                description: Among earlier places, the longest match wins, counted up
                                  to this many tokens. A match of this length gives all `draftTokens`.
                                maximum: 64
                                minimum: 1
                                type: integer
                          relaxed:
                            description: While the model thinks, a draft also passes if it is nearly the
                              likeliest token.
                            type: object
                            properties:
                              topK:
                                description: A draft must be among this many likeliest tokens.
                                maximum: 1024
                                minimum: 1
                                type: integer
                              delta:
                                description: Its probability may be this much below the likeliest token's.
                                maximum: 1
                                minimum: 0
                                type: number
                              beginThinkingToken:
                                maximum: 1073741824
                                minimum: 0
                                type: integer
                                description: The id of the token that opens the thinking phase, such as
                                  128798 in DeepSeek-R1.
                              endThinkingToken:
                                maximum: 1073741824
                                minimum: 0
                                type: integer
                                description: The id of the token that closes it, such as 128799 in DeepSeek-R1.
                      lora:
                        description: The memory that a worker keeps for adapters, if `model.adapters`
                          is given.
                        type: object
                        properties:
                          maxRank:
                            description: The largest rank that an adapter may have.
                            maximum: 512
                            minimum: 1
                            type: integer
                          slots:
                            description: Adapters that a worker holds at once, and so the most in one
                              batch. The one least recently used makes room for another.
                            maximum: 256
                            minimum: 1
                            type: integer
                      batchGate:
                        maximum: 65536
                        minimum: 1
                        type: integer
                        description: 'For benchmarks: a decode worker holds its first step until this
                          many requests have their prompts'' KV, and again whenever it has run empty.'
                      transport:
                        description: What carries the KV cache. `auto` is `ucx`, or `tcp` with a warning
                          where UCX is not installed. `nixl` needs that extra.
                        enum:
                        - auto
                        - ucx
                        - nixl
                        - tcp
                        type: string
                      stallTimeout:
                        description: A worker with work and no progress for this long fails its requests
                          and its liveness.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      loadTimeout:
                        description: A starting worker whose progress text stays the same for this long
                          exits. The wait for a group's other pods does not count.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      drainTimeout:
                        description: After SIGTERM, how long a worker goes on with its requests before
                          it gives them back. From half of this time, begun answers move to workers that
                          have room.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      maxDrainTimeout:
                        description: On a cluster, how long after SIGTERM a worker stays for the begun
                          answers that no other worker could take.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  metadata:
                    description: For the role's LeaderWorkerSet, where Kueue, Volcano and exclusive topology
                      read their settings. A change makes a new revision. Those of pods go in `template.metadata`.
                    type: object
                    properties:
                      labels:
                        description: Up to 64, such as `kueue.x-k8s.io/queue-name`.
                        maxProperties: 64
                        type: object
                        additionalProperties:
                          type: string
                        default: {}
                      annotations:
                        description: Up to 48 of 1,024 characters, such as `leaderworkerset.sigs.k8s.io/exclusive-topology`.
                        maxProperties: 48
                        type: object
                        additionalProperties:
                          maxLength: 1024
                          type: string
                        default: {}
                    default: {}
                  template:
                    description: A pod template, merged over the one that the operator makes. Its container
                      is `worker`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              decode:
                description: The workers that generate tokens.
                type: object
                properties:
                  replicas:
                    description: Workers. With 0 for prefill, decode workers compute their own prompts.
                      On a cluster, the role's scaler starts at this number, and is set to it again whenever
                      it changes.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 1
                  parallel:
                    description: How one worker's model is spread over ranks.
                    type: object
                    properties:
                      tensor:
                        description: Ranks that share each layer, one for each GPU.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      pipeline:
                        description: Stages that share out the layers. Each has `tensor` ranks.
                        maximum: 64
                        minimum: 1
                        type: integer
                        default: 1
                      expert:
                        description: Groups that those ranks form to share out the experts. Must divide
                          `tensor`.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      attentionData:
                        description: Give each rank whole requests for attention, and not a share of the
                          heads.
                        type: boolean
                        default: false
                      shardedEmbedding:
                        description: Divide the embedding among the ranks. Otherwise each has all of it,
                          and saves one sum.
                        type: boolean
                        default: true
                    default: {}
                  nodes:
                    description: Pods in a worker's LeaderWorkerSet group. Must divide its ranks, `parallel.tensor`
                      times `parallel.pipeline`.
                    maximum: 128
                    minimum: 1
                    type: integer
                    default: 1
                  engine:
                    description: Overrides `spec.engine` for this role, field by field.
                    type: object
                    properties:
                      device:
                        description: Under `disagg serve`, `auto` is cuda if the machine has a GPU that
                          torch can use. Elsewhere it is cuda for a role with several ranks or whose template
                          asks for a GPU, and else cpu.
                        enum:
                        - auto
                        - cpu
                        - cuda
                        type: string
                      kernels:
                        description: '`auto` is `triton` on cuda. On the CPU it is `cpu` if that library
                          was built, and logs if not. `reference` is plain torch. `triton` on the CPU
                          is interpreted, slowly, for checking.'
                        enum:
                        - auto
                        - cpu
                        - reference
                        - triton
                        type: string
                      disabledLibraries:
                        description: Libraries whose GPU kernels are not to be tried, named as in `/status`.
                          Without `cublas`, quantized weights stay on our own kernel.
                        items:
                          enum:
                          - flashinfer
                          - cudnn
                          - flash-attention
                          - cublas
                          type: string
                        maxItems: 4
                        type: array
                      threads:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: 'Compute threads in a CPU worker, which a pod''s ranks divide. Default:
                          the cores that it may use.'
                      maxSeqLen:
                        maximum: 1073741824
                        minimum: 2
                        type: integer
                        description: 'The longest prompt plus answer. Default: the model''s limit, or
                          the pool''s if that is less.'
                      maxBatchSize:
                        description: Requests that a worker runs at once, over all its ranks.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      maxTransfers:
                        description: Hand-offs that a decode worker has queued at prefill or under way,
                          apart from its batch.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      maxBatchTokens:
                        maximum: 1048576
                        minimum: 1
                        type: integer
                        description: 'The most tokens computed in one step; fewer if they would take over
                          a second (down to 256) or a quarter of `stallTimeout`. Longer prompts are computed
                          in chunks. Default: 8192 for prefill workers on GPUs, and otherwise 2048.'
                      timeBetweenTokens:
                        maxLength: 16
                        type: string
                        description: 'The target for a step with running streams, which takes only as
                          much of prompts as fits in it. Default: 1.7 times such a step with no prompt.
                          It is less for a large batch, and more while short prompts queue.'
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      chunking:
                        description: 'How prompts share a step: one after another in their fair order,
                          or in equal numbers of tokens.'
                        enum:
                        - firstCome
                        - equalShare
                        type: string
                      admission:
                        description: '`preempt` fills the pool, and pauses a request when it runs out.
                          `reserve` starts a request only when blocks for its whole `max_tokens` are free,
                          so none is ever paused.'
                        enum:
                        - preempt
                        - reserve
                        type: string
                      overlap:
                        description: Plan and launch each step while the one before it still runs. It
                          changes no token.
                        type: boolean
                      kvCache:
                        description: The pool of KV blocks in each worker.
                        type: object
                        properties:
                          blockSize:
                            enum:
                            - 8
                            - 16
                            - 32
                            - 64
                            - 128
                            - 256
                            type: integer
                            description: 'Tokens in a block. Default: 16, or 32 for MLA on a GPU, or the
                              least that the model can use. The roles may differ, but equal sizes hand
                              off without a copy. Recurrent state needs 16.'
                          dtype:
                            description: The precision of cached keys and values. `auto` follows the model.
                              `fp8` is E4M3, with the checkpoint's scales if it has any.
                            enum:
                            - auto
                            - bfloat16
                            - float32
                            - fp8
                            type: string
                          memoryFraction:
                            description: The most that the pool takes of the memory that is left once
                              the weights are loaded.
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          maxTokens:
                            maximum: 1073741824
                            minimum: 16
                            type: integer
                            description: 'The pool''s size, or each rank''s with `attentionData`. Default
                              on a GPU: all that `memoryFraction` allows. On the CPU: 32768, or the longest
                              sequence if that is more.'
                          prefixReuse:
                            description: Keep the blocks of finished requests for later prompts that start
                              the same way.
                            type: boolean
                          hostTokens:
                            description: The size of a tier in host memory, or each rank's with `attentionData`.
                              Blocks that the pool evicts are saved there, and restored for a prompt that
                              starts with them. 0 is no tier.
                            maximum: 16777216
                            minimum: 0
                            type: integer
                          disk:
                            description: A tier on disk, which outlasts its worker. Workers that see one
                              folder share its blocks.
                            type: object
                            properties:
                              path:
                                maxLength: 1024
                                type: string
                                description: 'An absolute path. The blocks go in a folder `disagg-kv`
                                  there, and nothing else is touched. Default: `/kv-cache`, with `claimName`.'
                                pattern: ^/
                              claimName:
                                maxLength: 253
                                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                                type: string
                                description: On a cluster, a PersistentVolumeClaim that the operator mounts
                                  at `path` in every worker.
                              maxSize:
                                description: The most that all the workers on the folder keep there together,
                                  in `Mi`, `Gi` or `Ti`. The least recently used blocks go first.
                                maxLength: 8
                                pattern: ^([1-9][0-9]{0,5})(Mi|Gi|Ti)$
                                type: string
                              maxDelay:
                                description: How far a read may fall behind computing the same tokens,
                                  before they are computed.
                                maxLength: 16
                                type: string
                                x-kubernetes-validations:
                                - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') &&
                                    self.matches('[1-9]')
                                  message: write a positive number and a unit, such as 500ms, 60s, 5m
                                    or 1h
                      cudaGraphs:
                        description: With the `triton` kernels, decode steps are recorded at start-up
                          and replayed.
                        type: object
                        properties:
                          enabled:
                            description: Without graphs, every kernel of every step is launched from Python.
                            type: boolean
                          batchSizes:
                            items:
                              maximum: 4096
                              minimum: 1
                              type: integer
                            maxItems: 128
                            minItems: 1
                            type: array
                            description: 'A step is padded to the next of these sizes, and one beyond
                              them all uses no graph. Default: 1, 2, 4, multiples of 8 up to 128 and of
                              64 beyond, and `maxBatchSize`.'
                      speculation:
                        description: Speculative decoding.
                        type: object
                        properties:
                          method:
                            description: 'The drafter: the model''s own MTP layers, an EAGLE3 head, a
                              small model, or n-gram lookup.'
                            enum:
                            - none
                            - mtp
                            - eagle3
                            - draft
                            - ngram
                            type: string
                          draftTokens:
                            description: The most tokens to draft in each step.
                            maximum: 16
                            minimum: 1
                            type: integer
                          model:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: The hub id or folder of the EAGLE3 head or the small model.
                          revision:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: 'Its hub branch, tag or commit. Default: main.'
                          acceptance:
                            description: How drafts are verified. `exact` changes no token. `rejection`
                              keeps the distribution, but not a seed's tokens. `relaxed` is lossy.
                            enum:
                            - exact
                            - rejection
                            - relaxed
                            type: string
                          ngram:
                            description: Drafts are what followed the sequence's last tokens when they
                              occurred before.
                            type: object
                            properties:
                              minMatch:
                                description: The fewest last tokens that must have occurred before. Such
                                  a match gives one draft, and each further matching token one more. Just
                                  after an edit to a copy, one token is enough.
                                maximum: 16
                                minimum: 1
                                type: integer
                              maxMatch:
                                description: Among earlier places, the longest match wins, counted up
                                  to this many tokens. A match of this length gives all `draftTokens`.
                                maximum: 64
                                minimum: 1
                                type: integer
                          relaxed:
                            description: While the model thinks, a draft also passes if it is nearly the
                              likeliest token.
                            type: object
                            properties:
                              topK:
                                description: A draft must be among this many likeliest tokens.
                                maximum: 1024
                                minimum: 1
                                type: integer
                              delta:
                                description: Its probability may be this much below the likeliest token's.
                                maximum: 1
                                minimum: 0
                                type: number
                              beginThinkingToken:
                                maximum: 1073741824
                                minimum: 0
                                type: integer
                                description: The id of the token that opens the thinking phase, such as
                                  128798 in DeepSeek-R1.
                              endThinkingToken:
                                maximum: 1073741824
                                minimum: 0
                                type: integer
                                description: The id of the token that closes it, such as 128799 in DeepSeek-R1.
                      lora:
                        description: The memory that a worker keeps for adapters, if `model.adapters`
                          is given.
                        type: object
                        properties:
                          maxRank:
                            description: The largest rank that an adapter may have.
                            maximum: 512
                            minimum: 1
                            type: integer
                          slots:
                            description: Adapters that a worker holds at once, and so the most in one
                              batch. The one least recently used makes room for another.
                            maximum: 256
                            minimum: 1
                            type: integer
                      batchGate:
                        maximum: 65536
                        minimum: 1
                        type: integer
                        description: 'For benchmarks: a decode worker holds its first step until this
                          many requests have their prompts'' KV, and again whenever it has run empty.'
                      transport:
                        description: What carries the KV cache. `auto` is `ucx`, or `tcp` with a warning
                          where UCX is not installed. `nixl` needs that extra.
                        enum:
                        - auto
                        - ucx
                        - nixl
                        - tcp
                        type: string
                      stallTimeout:
                        description: A worker with work and no progress for this long fails its requests
                          and its liveness.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      loadTimeout:
                        description: A starting worker whose progress text stays the same for this long
                          exits. The wait for a group's other pods does not count.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      drainTimeout:
                        description: After SIGTERM, how long a worker goes on with its requests before
                          it gives them back. From half of this time, begun answers move to workers that
                          have room.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                      maxDrainTimeout:
                        description: On a cluster, how long after SIGTERM a worker stays for the begun
                          answers that no other worker could take.
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                          message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  metadata:
                    description: For the role's LeaderWorkerSet, where Kueue, Volcano and exclusive topology
                      read their settings. A change makes a new revision. Those of pods go in `template.metadata`.
                    type: object
                    properties:
                      labels:
                        description: Up to 64, such as `kueue.x-k8s.io/queue-name`.
                        maxProperties: 64
                        type: object
                        additionalProperties:
                          type: string
                        default: {}
                      annotations:
                        description: Up to 48 of 1,024 characters, such as `leaderworkerset.sigs.k8s.io/exclusive-topology`.
                        maxProperties: 48
                        type: object
                        additionalProperties:
                          maxLength: 1024
                          type: string
                        default: {}
                    default: {}
                  template:
                    description: A pod template, merged over the one that the operator makes. Its container
                      is `worker`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              router:
                description: The OpenAI-compatible front end.
                type: object
                properties:
                  replicas:
                    description: Router pods.
                    maximum: 100
                    minimum: 1
                    type: integer
                    default: 1
                  split:
                    description: '`auto` chooses for each request between a hand-off and none, by costs
                      that it learns, and gives a worker of either role the other''s work. `always` keeps
                      the roles, as do `fallback: never` and `placement: roundRobin`.'
                    enum:
                    - auto
                    - always
                    type: string
                    default: auto
                  fallback:
                    description: With no prefill worker alive, decode computes prompts itself (`local`)
                      or requests wait.
                    enum:
                    - local
                    - never
                    type: string
                    default: local
                  placement:
                    description: 'How workers are chosen: by the prefix that they have cached and their
                      load, or in turn.'
                    enum:
                    - cacheAndLoad
                    - roundRobin
                    type: string
                    default: cacheAndLoad
                  localPrefillTokens:
                    description: Decode computes this many uncached prompt tokens, or fewer, by itself.
                    maximum: 1073741824
                    minimum: 0
                    type: integer
                    default: 0
                  maxQueue:
                    description: Choices (`n` for each prompt) that may wait in each router. Further requests
                      get 429, unless they are within their fair share.
                    maximum: 1048576
                    minimum: 0
                    type: integer
                    default: 256
                  queueTimeout:
                    description: How long a request waits for its prompt to be begun, here and on the
                      workers, and again after losing a worker.
                    maxLength: 16
                    type: string
                    default: 120s
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  onDemand:
                    description: 'Roles that KEDA or the like takes to 0 workers, and starts again for
                      a held request. A role whose `autoscaling` has `minReplicas: 0` is on demand anyway.'
                    items:
                      enum:
                      - prefill
                      - decode
                      type: string
                    maxItems: 2
                    type: array
                    default: []
                  wakeTimeout:
                    description: How long a request is held for workers on demand to start, if that is
                      over `queueTimeout`.
                    maxLength: 16
                    type: string
                    default: 30m
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  pauseTimeout:
                    description: How long a begun request may stay paused to make room for others.
                    maxLength: 16
                    type: string
                    default: 30m
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  anyModel:
                    description: Answer a request whatever its `model` is. Otherwise only the served name
                      gets no 404.
                    type: boolean
                    default: false
                  maxBodyBytes:
                    description: The largest request body.
                    maximum: 268435456
                    minimum: 1024
                    type: integer
                    default: 8388608
                  chatTemplate:
                    maxLength: 131072
                    minLength: 1
                    type: string
                    description: A Jinja chat template to use in place of the model's, or the path of
                      a file with one. On a cluster, the path is in the router's pod.
                  chatTemplateKwargs:
                    description: 'Variables for the chat template, such as `enable_thinking: false`. A
                      request''s own win.'
                    maxProperties: 64
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  sampling:
                    description: For requests that leave these out. Each wins over the model's generation_config.json.
                    type: object
                    properties:
                      useGenerationConfig:
                        description: Take the defaults that are not given here from the model's generation_config.json.
                        type: boolean
                        default: true
                      temperature:
                        maximum: 100
                        minimum: 0
                        type: number
                        description: 0 is greedy.
                      topP:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 1 is no limit.
                      topK:
                        maximum: 1073741824
                        minimum: -1
                        type: integer
                        description: 0 or -1 is no limit.
                      minP:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 0 is no limit.
                      presencePenalty:
                        maximum: 2
                        minimum: -2
                        type: number
                        description: 0 is none.
                      frequencyPenalty:
                        maximum: 2
                        minimum: -2
                        type: number
                        description: 0 is none.
                      repetitionPenalty:
                        maximum: 100
                        minimum: 0.01
                        type: number
                        description: 1 is none.
                    default: {}
                  allowedOrigins:
                    description: The web pages that may call the API (CORS), such as `https://chat.example.com`,
                      or `*`.
                    items:
                      maxLength: 300
                      pattern: ^(\*|[-+.a-z]+://[^/\s*]+)$
                      type: string
                    maxItems: 64
                    type: array
                    default: []
                  allowedHosts:
                    description: Names that may be in a request's Host, such as `llm.example.com`, `*.example.com`
                      or `*`. Addresses and private names, such as `localhost`, always may.
                    items:
                      maxLength: 253
                      pattern: ^(\*|(\*\.)?[-._a-zA-Z0-9]+)$
                      type: string
                    maxItems: 64
                    type: array
                    default: []
                  toolFormat:
                    description: How the model writes tool calls. `auto` tells from the chat template.
                    enum:
                    - auto
                    - deepseek
                    - dsml
                    - glm
                    - harmony
                    - hermes
                    - kimi
                    - llama
                    - minimax
                    - mistral
                    - qwenXml
                    type: string
                    default: auto
                  reasoning:
                    description: With `think`, what a chat answer has between `<think>` and `</think>`
                      is its `reasoning_content`. `auto` is that if the chat template has the closing
                      tag, or Mistral's `[/THINK]`. The `harmony` format has a channel for reasoning,
                      whatever this says.
                    enum:
                    - auto
                    - think
                    - none
                    type: string
                    default: auto
                  requestLog:
                    description: A line of JSON for each request. `withPrompts` adds the start of its
                      first prompt's text.
                    enum:
                    - none
                    - figures
                    - withPrompts
                    type: string
                    default: figures
                  vllmMetrics:
                    description: Also serve metrics under vLLM's names, for dashboards and autoscalers
                      written for vLLM.
                    type: boolean
                    default: false
                  drainTimeout:
                    description: After SIGTERM, how long the router goes on with its requests before it
                      fails them. On a cluster, how long it still takes new ones.
                    maxLength: 16
                    type: string
                    default: 60s
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  maxDrainTimeout:
                    description: On a cluster, how long after SIGTERM the router stays for the requests
                      that it has.
                    maxLength: 16
                    type: string
                    default: 1h
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  template:
                    description: A pod template, merged over the one that the operator makes. Its container
                      is `router`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              rollout:
                description: How a changed spec replaces running workers.
                type: object
                properties:
                  maxSurge:
                    description: Workers of a role that may exist beyond its `replicas`.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 1
                  maxUnavailable:
                    description: Workers of a role that may be missing from its `replicas`.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 0
                default: {}
              autoscaling:
                description: Has the operator size both roles from the routers' figures. Each role's `replicas`
                  is then where it starts.
                required:
                - timeToFirstToken
                - timeBetweenTokens
                - gpuBudget
                type: object
                properties:
                  timeToFirstToken:
                    description: The target for 99% of requests, from arrival at a router.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  timeBetweenTokens:
                    description: The target for 99% of requests, as the mean over an answer.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  gpuBudget:
                    description: The most GPUs for both roles together. A worker counts its ranks, on
                      the CPU too.
                    maximum: 1048576
                    minimum: 2
                    type: integer
                  prefill:
                    description: Bounds on prefill workers.
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest. These are all that meets a sudden rush after a quiet
                          time. With 0, the role has no worker after `scaleDownAfter` without a request,
                          and the next request starts one.
                        maximum: 1000
                        minimum: 0
                        type: integer
                        default: 1
                      maxReplicas:
                        description: The most.
                        maximum: 1000
                        minimum: 1
                        type: integer
                        default: 1000
                    default: {}
                  decode:
                    description: Bounds on decode workers.
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest. These are all that meets a sudden rush after a quiet
                          time. With 0, the role has no worker after `scaleDownAfter` without a request,
                          and the next request starts one.
                        maximum: 1000
                        minimum: 0
                        type: integer
                        default: 1
                      maxReplicas:
                        description: The most.
                        maximum: 1000
                        minimum: 1
                        type: integer
                        default: 1000
                    default: {}
                  headroomPercent:
                    description: 'Load to be ready for beyond the forecast: the size of a burst that does
                      no harm.'
                    maximum: 1000
                    minimum: 0
                    type: integer
                    default: 10
                  scaleDownAfter:
                    description: How long a worker must have been spare before it goes.
                    maxLength: 16
                    type: string
                    default: 15m
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
                  interval:
                    description: How often the routers are read. Less than 1s counts as 1s.
                    maxLength: 16
                    type: string
                    default: 15s
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                      message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
              security:
                description: Each part is off unless it is given. Its files may change while the deployment
                  runs.
                type: object
                properties:
                  apiKeys:
                    description: The keys that the router accepts, one on each line of a file or of a
                      folder's files.
                    type: object
                    properties:
                      secret:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: On a cluster, the Secret that has the files. It is mounted, and used
                          in place of `path`.
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: Where the files are outside a cluster, or in the pod if there is
                          no `secret`.
                  tls:
                    description: HTTPS at the router, from a folder with tls.crt and tls.key.
                    type: object
                    properties:
                      secret:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: On a cluster, the Secret that has the files. It is mounted, and used
                          in place of `path`.
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: Where the files are outside a cluster, or in the pod if there is
                          no `secret`.
                  mutualTls:
                    description: TLS among routers and workers, from a folder with tls.crt, tls.key and
                      ca.crt.
                    type: object
                    properties:
                      secret:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: On a cluster, the Secret that has the files. It is mounted, and used
                          in place of `path`.
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: Where the files are outside a cluster, or in the pod if there is
                          no `secret`.
                      peerName:
                        description: The DNS name that a worker's certificate must have, whatever its
                          address.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        default: disagg
                default: {}
              tracing:
                description: OpenTelemetry traces, with a span from the router and from each worker of
                  a request.
                type: object
                properties:
                  endpoint:
                    maxLength: 2048
                    pattern: ^https?://[^\s/]+(/\S*)?$
                    type: string
                    description: 'A collector''s URL for OTLP over HTTP, such as `http://collector:4318`.
                      Default: no traces.'
                  ratio:
                    description: The share of requests to trace, of those whose caller's `traceparent`
                      does not decide.
                    maximum: 1
                    minimum: 0
                    type: number
                    default: 1.0
                default: {}
              peerTimeout:
                description: How long a router or worker may leave a ping unanswered before it counts
                  as frozen, from 1s to 10m. The limits on a greeting and on a silent KV transfer rise
                  to it. Raise it for slow or throttled nodes.
                maxLength: 16
                type: string
                default: 3s
                x-kubernetes-validations:
                - rule: self.matches(r'^([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)$') && self.matches('[1-9]')
                  message: write a positive number and a unit, such as 500ms, 60s, 5m or 1h
            x-kubernetes-validations:
            - rule: '(self.prefill.?engine.?transport.hasValue() ? self.prefill.engine.transport : self.engine.transport)
                == (self.decode.?engine.?transport.hasValue() ? self.decode.engine.transport : self.engine.transport)'
              fieldPath: .engine.transport
              message: the roles differ; set it once, in spec.engine
            - rule: '(self.prefill.?engine.?kvCache.?dtype.hasValue() ? self.prefill.engine.kvCache.dtype
                : self.engine.kvCache.dtype) == (self.decode.?engine.?kvCache.?dtype.hasValue() ? self.decode.engine.kvCache.dtype
                : self.engine.kvCache.dtype)'
              fieldPath: .engine.kvCache.dtype
              message: the roles differ; set it once, in spec.engine
            - rule: '(self.prefill.?engine.?lora.?maxRank.hasValue() ? self.prefill.engine.lora.maxRank
                : self.engine.lora.maxRank) == (self.decode.?engine.?lora.?maxRank.hasValue() ? self.decode.engine.lora.maxRank
                : self.engine.lora.maxRank)'
              fieldPath: .engine.lora.maxRank
              message: the roles differ; set it once, in spec.engine
            - rule: self.rollout.maxSurge > 0 || self.rollout.maxUnavailable > 0
              fieldPath: .rollout
              message: maxSurge and maxUnavailable are both 0; raise one of them
            - rule: (self.prefill.parallel.tensor * self.prefill.parallel.pipeline) % self.prefill.nodes
                == 0
              fieldPath: .prefill.nodes
              message: must divide prefill.parallel.tensor times parallel.pipeline; change one of them
            - rule: self.prefill.parallel.tensor % self.prefill.parallel.expert == 0
              fieldPath: .prefill.parallel.expert
              message: must divide prefill.parallel.tensor; change one of them
            - rule: '(self.prefill.?engine.?kvCache.?maxTokens.hasValue() ? self.prefill.engine.kvCache.maxTokens
                : self.?engine.?kvCache.?maxTokens.orValue(1073741824)) >= (self.prefill.?engine.?maxSeqLen.hasValue()
                ? self.prefill.engine.maxSeqLen : self.?engine.?maxSeqLen.orValue(0))'
              fieldPath: .engine.kvCache.maxTokens
              message: prefill's pool cannot hold one request of maxSeqLen; raise the first or lower the
                second
            - rule: (self.decode.parallel.tensor * self.decode.parallel.pipeline) % self.decode.nodes
                == 0
              fieldPath: .decode.nodes
              message: must divide decode.parallel.tensor times parallel.pipeline; change one of them
            - rule: self.decode.parallel.tensor % self.decode.parallel.expert == 0
              fieldPath: .decode.parallel.expert
              message: must divide decode.parallel.tensor; change one of them
            - rule: '(self.decode.?engine.?kvCache.?maxTokens.hasValue() ? self.decode.engine.kvCache.maxTokens
                : self.?engine.?kvCache.?maxTokens.orValue(1073741824)) >= (self.decode.?engine.?maxSeqLen.hasValue()
                ? self.decode.engine.maxSeqLen : self.?engine.?maxSeqLen.orValue(0))'
              fieldPath: .engine.kvCache.maxTokens
              message: decode's pool cannot hold one request of maxSeqLen; raise the first or lower the
                second
            - rule: '!has(self.autoscaling) || (self.prefill.replicas == 0) == (self.decode.replicas ==
                0)'
              fieldPath: .autoscaling
              message: it sizes both roles, and one has 0 replicas; give each at least 1, or both 0 to
                park the deployment
            - rule: '!has(self.autoscaling) || (self.autoscaling.prefill.minReplicas > 0 ? self.autoscaling.prefill.minReplicas
                : 1) * self.prefill.parallel.tensor * self.prefill.parallel.pipeline + (self.autoscaling.decode.minReplicas
                > 0 ? self.autoscaling.decode.minReplicas : 1) * self.decode.parallel.tensor * self.decode.parallel.pipeline
                <= self.autoscaling.gpuBudget'
              fieldPath: .autoscaling.gpuBudget
              message: the roles' minReplicas, and at least one worker of each, take more GPUs; raise
                the budget or lower those
            - rule: '!has(self.autoscaling) || self.autoscaling.prefill.minReplicas <= self.autoscaling.prefill.maxReplicas'
              fieldPath: .autoscaling.prefill.minReplicas
              message: is above maxReplicas; change one of them
            - rule: '!has(self.autoscaling) || self.autoscaling.decode.minReplicas <= self.autoscaling.decode.maxReplicas'
              fieldPath: .autoscaling.decode.minReplicas
              message: is above maxReplicas; change one of them
          status:
            description: What the operator last saw.
            required:
            - observedGeneration
            - revision
            - url
            - prefill
            - decode
            - router
            - conditions
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this describes.
                type: integer
              revision:
                description: The hash in the names of the current workers.
                type: string
              url:
                description: The OpenAI base URL inside the cluster.
                type: string
              prefill:
                description: How many workers of a role, or routers, there are. A worker is a whole group
                  of pods.
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                type: object
                properties:
                  replicas:
                    description: Of all revisions.
                    type: integer
                  readyReplicas:
                    description: Those of them that are ready.
                    type: integer
                  updatedReplicas:
                    description: Those of them that are of the current revision.
                    type: integer
              decode:
                description: How many workers of a role, or routers, there are. A worker is a whole group
                  of pods.
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                type: object
                properties:
                  replicas:
                    description: Of all revisions.
                    type: integer
                  readyReplicas:
                    description: Those of them that are ready.
                    type: integer
                  updatedReplicas:
                    description: Those of them that are of the current revision.
                    type: integer
              router:
                description: How many workers of a role, or routers, there are. A worker is a whole group
                  of pods.
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                type: object
                properties:
                  replicas:
                    description: Of all revisions.
                    type: integer
                  readyReplicas:
                    description: Those of them that are ready.
                    type: integer
                  updatedReplicas:
                    description: Those of them that are of the current revision.
                    type: integer
              conditions:
                description: Ready, Available, Progressing and NetworkDegraded, and at times Reconciling
                  or Stalled.
                items:
                  description: One aspect of the deployment's state.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: '`Ready`: all that the spec asks for runs. `Available`: a request would
                        be served. `Progressing`: the deployment is on its way to its spec, with nothing
                        in the way. `Reconciling` and `Stalled` are there only while true: waiting may
                        help, or will not. `NetworkDegraded`: NCCL or KV uses TCP on a node that has RDMA.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in full. For a failure, in the words of whatever failed.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            default:
              observedGeneration: -1
              revision: ''
              url: ''
              prefill:
                replicas: 0
                readyReplicas: 0
                updatedReplicas: 0
              decode:
                replicas: 0
                readyReplicas: 0
                updatedReplicas: 0
              router:
                replicas: 0
                readyReplicas: 0
                updatedReplicas: 0
              conditions: []
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 32 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: 'metadata.name: use at most 32 lower-case letters, digits and hyphens, from a letter
            to a letter or digit, as the names of the Service and the pods are made from it'
