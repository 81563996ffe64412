package onceward.v1;

import static io.grpc.MethodDescriptor.generateFullMethodName;

/**
 * <pre>
 * Guards work that must not run twice: Begin, do the work only if the answer is
 * `acquired`, then Complete or Fail.
 * Calls on one key are linearizable across replicas, and a reply is sent only
 * once what it reports is durable. Every call is safe to resend unchanged.
 * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
 * is also in the `onceward-reason` metadata. Any call can get:
 *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
 *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
 *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
 *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
 *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
 * </pre>
 */
@io.grpc.stub.annotations.GrpcGenerated
public final class IdempotencyServiceGrpc {

  private IdempotencyServiceGrpc() {}

  public static final java.lang.String SERVICE_NAME = "onceward.v1.IdempotencyService";

  // Static method descriptors that strictly reflect the proto.
  private static volatile io.grpc.MethodDescriptor<onceward.v1.BeginRequest,
      onceward.v1.BeginResponse> getBeginMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Begin",
      requestType = onceward.v1.BeginRequest.class,
      responseType = onceward.v1.BeginResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.BeginRequest,
      onceward.v1.BeginResponse> getBeginMethod() {
    io.grpc.MethodDescriptor<onceward.v1.BeginRequest, onceward.v1.BeginResponse> getBeginMethod;
    if ((getBeginMethod = IdempotencyServiceGrpc.getBeginMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getBeginMethod = IdempotencyServiceGrpc.getBeginMethod) == null) {
          IdempotencyServiceGrpc.getBeginMethod = getBeginMethod =
              io.grpc.MethodDescriptor.<onceward.v1.BeginRequest, onceward.v1.BeginResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Begin"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.BeginRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.BeginResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Begin"))
              .build();
        }
      }
    }
    return getBeginMethod;
  }

  private static volatile io.grpc.MethodDescriptor<onceward.v1.CompleteRequest,
      onceward.v1.CompleteResponse> getCompleteMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Complete",
      requestType = onceward.v1.CompleteRequest.class,
      responseType = onceward.v1.CompleteResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.CompleteRequest,
      onceward.v1.CompleteResponse> getCompleteMethod() {
    io.grpc.MethodDescriptor<onceward.v1.CompleteRequest, onceward.v1.CompleteResponse> getCompleteMethod;
    if ((getCompleteMethod = IdempotencyServiceGrpc.getCompleteMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getCompleteMethod = IdempotencyServiceGrpc.getCompleteMethod) == null) {
          IdempotencyServiceGrpc.getCompleteMethod = getCompleteMethod =
              io.grpc.MethodDescriptor.<onceward.v1.CompleteRequest, onceward.v1.CompleteResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Complete"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.CompleteRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.CompleteResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Complete"))
              .build();
        }
      }
    }
    return getCompleteMethod;
  }

  private static volatile io.grpc.MethodDescriptor<onceward.v1.FailRequest,
      onceward.v1.FailResponse> getFailMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Fail",
      requestType = onceward.v1.FailRequest.class,
      responseType = onceward.v1.FailResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.FailRequest,
      onceward.v1.FailResponse> getFailMethod() {
    io.grpc.MethodDescriptor<onceward.v1.FailRequest, onceward.v1.FailResponse> getFailMethod;
    if ((getFailMethod = IdempotencyServiceGrpc.getFailMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getFailMethod = IdempotencyServiceGrpc.getFailMethod) == null) {
          IdempotencyServiceGrpc.getFailMethod = getFailMethod =
              io.grpc.MethodDescriptor.<onceward.v1.FailRequest, onceward.v1.FailResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Fail"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.FailRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.FailResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Fail"))
              .build();
        }
      }
    }
    return getFailMethod;
  }

  private static volatile io.grpc.MethodDescriptor<onceward.v1.ExtendRequest,
      onceward.v1.ExtendResponse> getExtendMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Extend",
      requestType = onceward.v1.ExtendRequest.class,
      responseType = onceward.v1.ExtendResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.ExtendRequest,
      onceward.v1.ExtendResponse> getExtendMethod() {
    io.grpc.MethodDescriptor<onceward.v1.ExtendRequest, onceward.v1.ExtendResponse> getExtendMethod;
    if ((getExtendMethod = IdempotencyServiceGrpc.getExtendMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getExtendMethod = IdempotencyServiceGrpc.getExtendMethod) == null) {
          IdempotencyServiceGrpc.getExtendMethod = getExtendMethod =
              io.grpc.MethodDescriptor.<onceward.v1.ExtendRequest, onceward.v1.ExtendResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Extend"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.ExtendRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.ExtendResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Extend"))
              .build();
        }
      }
    }
    return getExtendMethod;
  }

  private static volatile io.grpc.MethodDescriptor<onceward.v1.LookupRequest,
      onceward.v1.LookupResponse> getLookupMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Lookup",
      requestType = onceward.v1.LookupRequest.class,
      responseType = onceward.v1.LookupResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.LookupRequest,
      onceward.v1.LookupResponse> getLookupMethod() {
    io.grpc.MethodDescriptor<onceward.v1.LookupRequest, onceward.v1.LookupResponse> getLookupMethod;
    if ((getLookupMethod = IdempotencyServiceGrpc.getLookupMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getLookupMethod = IdempotencyServiceGrpc.getLookupMethod) == null) {
          IdempotencyServiceGrpc.getLookupMethod = getLookupMethod =
              io.grpc.MethodDescriptor.<onceward.v1.LookupRequest, onceward.v1.LookupResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Lookup"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.LookupRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.LookupResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Lookup"))
              .build();
        }
      }
    }
    return getLookupMethod;
  }

  private static volatile io.grpc.MethodDescriptor<onceward.v1.BatchRequest,
      onceward.v1.BatchResponse> getBatchMethod;

  @io.grpc.stub.annotations.RpcMethod(
      fullMethodName = SERVICE_NAME + '/' + "Batch",
      requestType = onceward.v1.BatchRequest.class,
      responseType = onceward.v1.BatchResponse.class,
      methodType = io.grpc.MethodDescriptor.MethodType.UNARY)
  public static io.grpc.MethodDescriptor<onceward.v1.BatchRequest,
      onceward.v1.BatchResponse> getBatchMethod() {
    io.grpc.MethodDescriptor<onceward.v1.BatchRequest, onceward.v1.BatchResponse> getBatchMethod;
    if ((getBatchMethod = IdempotencyServiceGrpc.getBatchMethod) == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        if ((getBatchMethod = IdempotencyServiceGrpc.getBatchMethod) == null) {
          IdempotencyServiceGrpc.getBatchMethod = getBatchMethod =
              io.grpc.MethodDescriptor.<onceward.v1.BatchRequest, onceward.v1.BatchResponse>newBuilder()
              .setType(io.grpc.MethodDescriptor.MethodType.UNARY)
              .setFullMethodName(generateFullMethodName(SERVICE_NAME, "Batch"))
              .setSampledToLocalTracing(true)
              .setRequestMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.BatchRequest.getDefaultInstance()))
              .setResponseMarshaller(io.grpc.protobuf.ProtoUtils.marshaller(
                  onceward.v1.BatchResponse.getDefaultInstance()))
              .setSchemaDescriptor(new IdempotencyServiceMethodDescriptorSupplier("Batch"))
              .build();
        }
      }
    }
    return getBatchMethod;
  }

  /**
   * Creates a new async stub that supports all call types for the service
   */
  public static IdempotencyServiceStub newStub(io.grpc.Channel channel) {
    io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceStub> factory =
      new io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceStub>() {
        @java.lang.Override
        public IdempotencyServiceStub newStub(io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
          return new IdempotencyServiceStub(channel, callOptions);
        }
      };
    return IdempotencyServiceStub.newStub(factory, channel);
  }

  /**
   * Creates a new blocking-style stub that supports all types of calls on the service
   */
  public static IdempotencyServiceBlockingV2Stub newBlockingV2Stub(
      io.grpc.Channel channel) {
    io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceBlockingV2Stub> factory =
      new io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceBlockingV2Stub>() {
        @java.lang.Override
        public IdempotencyServiceBlockingV2Stub newStub(io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
          return new IdempotencyServiceBlockingV2Stub(channel, callOptions);
        }
      };
    return IdempotencyServiceBlockingV2Stub.newStub(factory, channel);
  }

  /**
   * Creates a new blocking-style stub that supports unary and streaming output calls on the service
   */
  public static IdempotencyServiceBlockingStub newBlockingStub(
      io.grpc.Channel channel) {
    io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceBlockingStub> factory =
      new io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceBlockingStub>() {
        @java.lang.Override
        public IdempotencyServiceBlockingStub newStub(io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
          return new IdempotencyServiceBlockingStub(channel, callOptions);
        }
      };
    return IdempotencyServiceBlockingStub.newStub(factory, channel);
  }

  /**
   * Creates a new ListenableFuture-style stub that supports unary calls on the service
   */
  public static IdempotencyServiceFutureStub newFutureStub(
      io.grpc.Channel channel) {
    io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceFutureStub> factory =
      new io.grpc.stub.AbstractStub.StubFactory<IdempotencyServiceFutureStub>() {
        @java.lang.Override
        public IdempotencyServiceFutureStub newStub(io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
          return new IdempotencyServiceFutureStub(channel, callOptions);
        }
      };
    return IdempotencyServiceFutureStub.newStub(factory, channel);
  }

  /**
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public interface AsyncService {

    /**
     * <pre>
     * Asks for the right to do the work. Gets ATTEMPT_ENDED if `attempt_id`
     * already failed, was resolved, or is among the last 16 superseded.
     * </pre>
     */
    default void begin(onceward.v1.BeginRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.BeginResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getBeginMethod(), responseObserver);
    }

    /**
     * <pre>
     * Stores the response for good, from any state that is not final. A lapsed
     * lease still counts until another attempt starts.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED if
     * the key is final with another state or response, and RESPONSE_TOO_LARGE past
     * 1 MiB. The attempt then stays open: send a summary with `body_omitted`.
     * </pre>
     */
    default void complete(onceward.v1.CompleteRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.CompleteResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getCompleteMethod(), responseObserver);
    }

    /**
     * <pre>
     * Ends the attempt without success. Its errors are those of Complete.
     * </pre>
     */
    default void fail(onceward.v1.FailRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.FailResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getFailMethod(), responseObserver);
    }

    /**
     * <pre>
     * Renews the lease of a running or lapsed attempt, and may save a checkpoint.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED on
     * a final key, and ATTEMPT_ENDED after any other Fail or Resolve.
     * </pre>
     */
    default void extend(onceward.v1.ExtendRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.ExtendResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getExtendMethod(), responseObserver);
    }

    /**
     * <pre>
     * Reads a key without changing it.
     * </pre>
     */
    default void lookup(onceward.v1.LookupRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.LookupResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getLookupMethod(), responseObserver);
    }

    /**
     * <pre>
     * Makes up to 500 calls, of 4 MiB together, in one round trip. Each succeeds
     * or fails alone, and calls on one key apply in order.
     * </pre>
     */
    default void batch(onceward.v1.BatchRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.BatchResponse> responseObserver) {
      io.grpc.stub.ServerCalls.asyncUnimplementedUnaryCall(getBatchMethod(), responseObserver);
    }
  }

  /**
   * Base class for the server implementation of the service IdempotencyService.
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public static abstract class IdempotencyServiceImplBase
      implements io.grpc.BindableService, AsyncService {

    @java.lang.Override public final io.grpc.ServerServiceDefinition bindService() {
      return IdempotencyServiceGrpc.bindService(this);
    }
  }

  /**
   * A stub to allow clients to do asynchronous rpc calls to service IdempotencyService.
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public static final class IdempotencyServiceStub
      extends io.grpc.stub.AbstractAsyncStub<IdempotencyServiceStub> {
    private IdempotencyServiceStub(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      super(channel, callOptions);
    }

    @java.lang.Override
    protected IdempotencyServiceStub build(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      return new IdempotencyServiceStub(channel, callOptions);
    }

    /**
     * <pre>
     * Asks for the right to do the work. Gets ATTEMPT_ENDED if `attempt_id`
     * already failed, was resolved, or is among the last 16 superseded.
     * </pre>
     */
    public void begin(onceward.v1.BeginRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.BeginResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getBeginMethod(), getCallOptions()), request, responseObserver);
    }

    /**
     * <pre>
     * Stores the response for good, from any state that is not final. A lapsed
     * lease still counts until another attempt starts.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED if
     * the key is final with another state or response, and RESPONSE_TOO_LARGE past
     * 1 MiB. The attempt then stays open: send a summary with `body_omitted`.
     * </pre>
     */
    public void complete(onceward.v1.CompleteRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.CompleteResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getCompleteMethod(), getCallOptions()), request, responseObserver);
    }

    /**
     * <pre>
     * Ends the attempt without success. Its errors are those of Complete.
     * </pre>
     */
    public void fail(onceward.v1.FailRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.FailResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getFailMethod(), getCallOptions()), request, responseObserver);
    }

    /**
     * <pre>
     * Renews the lease of a running or lapsed attempt, and may save a checkpoint.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED on
     * a final key, and ATTEMPT_ENDED after any other Fail or Resolve.
     * </pre>
     */
    public void extend(onceward.v1.ExtendRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.ExtendResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getExtendMethod(), getCallOptions()), request, responseObserver);
    }

    /**
     * <pre>
     * Reads a key without changing it.
     * </pre>
     */
    public void lookup(onceward.v1.LookupRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.LookupResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getLookupMethod(), getCallOptions()), request, responseObserver);
    }

    /**
     * <pre>
     * Makes up to 500 calls, of 4 MiB together, in one round trip. Each succeeds
     * or fails alone, and calls on one key apply in order.
     * </pre>
     */
    public void batch(onceward.v1.BatchRequest request,
        io.grpc.stub.StreamObserver<onceward.v1.BatchResponse> responseObserver) {
      io.grpc.stub.ClientCalls.asyncUnaryCall(
          getChannel().newCall(getBatchMethod(), getCallOptions()), request, responseObserver);
    }
  }

  /**
   * A stub to allow clients to do synchronous rpc calls to service IdempotencyService.
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public static final class IdempotencyServiceBlockingV2Stub
      extends io.grpc.stub.AbstractBlockingStub<IdempotencyServiceBlockingV2Stub> {
    private IdempotencyServiceBlockingV2Stub(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      super(channel, callOptions);
    }

    @java.lang.Override
    protected IdempotencyServiceBlockingV2Stub build(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      return new IdempotencyServiceBlockingV2Stub(channel, callOptions);
    }

    /**
     * <pre>
     * Asks for the right to do the work. Gets ATTEMPT_ENDED if `attempt_id`
     * already failed, was resolved, or is among the last 16 superseded.
     * </pre>
     */
    public onceward.v1.BeginResponse begin(onceward.v1.BeginRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getBeginMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Stores the response for good, from any state that is not final. A lapsed
     * lease still counts until another attempt starts.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED if
     * the key is final with another state or response, and RESPONSE_TOO_LARGE past
     * 1 MiB. The attempt then stays open: send a summary with `body_omitted`.
     * </pre>
     */
    public onceward.v1.CompleteResponse complete(onceward.v1.CompleteRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getCompleteMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Ends the attempt without success. Its errors are those of Complete.
     * </pre>
     */
    public onceward.v1.FailResponse fail(onceward.v1.FailRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getFailMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Renews the lease of a running or lapsed attempt, and may save a checkpoint.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED on
     * a final key, and ATTEMPT_ENDED after any other Fail or Resolve.
     * </pre>
     */
    public onceward.v1.ExtendResponse extend(onceward.v1.ExtendRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getExtendMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Reads a key without changing it.
     * </pre>
     */
    public onceward.v1.LookupResponse lookup(onceward.v1.LookupRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getLookupMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Makes up to 500 calls, of 4 MiB together, in one round trip. Each succeeds
     * or fails alone, and calls on one key apply in order.
     * </pre>
     */
    public onceward.v1.BatchResponse batch(onceward.v1.BatchRequest request) throws io.grpc.StatusException {
      return io.grpc.stub.ClientCalls.blockingV2UnaryCall(
          getChannel(), getBatchMethod(), getCallOptions(), request);
    }
  }

  /**
   * A stub to allow clients to do limited synchronous rpc calls to service IdempotencyService.
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public static final class IdempotencyServiceBlockingStub
      extends io.grpc.stub.AbstractBlockingStub<IdempotencyServiceBlockingStub> {
    private IdempotencyServiceBlockingStub(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      super(channel, callOptions);
    }

    @java.lang.Override
    protected IdempotencyServiceBlockingStub build(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      return new IdempotencyServiceBlockingStub(channel, callOptions);
    }

    /**
     * <pre>
     * Asks for the right to do the work. Gets ATTEMPT_ENDED if `attempt_id`
     * already failed, was resolved, or is among the last 16 superseded.
     * </pre>
     */
    public onceward.v1.BeginResponse begin(onceward.v1.BeginRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getBeginMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Stores the response for good, from any state that is not final. A lapsed
     * lease still counts until another attempt starts.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED if
     * the key is final with another state or response, and RESPONSE_TOO_LARGE past
     * 1 MiB. The attempt then stays open: send a summary with `body_omitted`.
     * </pre>
     */
    public onceward.v1.CompleteResponse complete(onceward.v1.CompleteRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getCompleteMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Ends the attempt without success. Its errors are those of Complete.
     * </pre>
     */
    public onceward.v1.FailResponse fail(onceward.v1.FailRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getFailMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Renews the lease of a running or lapsed attempt, and may save a checkpoint.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED on
     * a final key, and ATTEMPT_ENDED after any other Fail or Resolve.
     * </pre>
     */
    public onceward.v1.ExtendResponse extend(onceward.v1.ExtendRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getExtendMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Reads a key without changing it.
     * </pre>
     */
    public onceward.v1.LookupResponse lookup(onceward.v1.LookupRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getLookupMethod(), getCallOptions(), request);
    }

    /**
     * <pre>
     * Makes up to 500 calls, of 4 MiB together, in one round trip. Each succeeds
     * or fails alone, and calls on one key apply in order.
     * </pre>
     */
    public onceward.v1.BatchResponse batch(onceward.v1.BatchRequest request) {
      return io.grpc.stub.ClientCalls.blockingUnaryCall(
          getChannel(), getBatchMethod(), getCallOptions(), request);
    }
  }

  /**
   * A stub to allow clients to do ListenableFuture-style rpc calls to service IdempotencyService.
   * <pre>
   * Guards work that must not run twice: Begin, do the work only if the answer is
   * `acquired`, then Complete or Fail.
   * Calls on one key are linearizable across replicas, and a reply is sent only
   * once what it reports is durable. Every call is safe to resend unchanged.
   * Errors carry a `google.rpc.ErrorInfo` in the domain `onceward`, whose reason
   * is also in the `onceward-reason` metadata. Any call can get:
   *   INVALID_ARGUMENT   INVALID_FIELD      A value is missing or out of range.
   *   UNAUTHENTICATED    UNAUTHENTICATED    The bearer token is missing or unknown.
   *   PERMISSION_DENIED  PERMISSION_DENIED  The token lacks the namespace.
   *   UNAVAILABLE        OVERLOADED         Nothing was written. Resend after RetryInfo.
   *   UNAVAILABLE        STORE_UNAVAILABLE  The write may have happened. Resend.
   * </pre>
   */
  public static final class IdempotencyServiceFutureStub
      extends io.grpc.stub.AbstractFutureStub<IdempotencyServiceFutureStub> {
    private IdempotencyServiceFutureStub(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      super(channel, callOptions);
    }

    @java.lang.Override
    protected IdempotencyServiceFutureStub build(
        io.grpc.Channel channel, io.grpc.CallOptions callOptions) {
      return new IdempotencyServiceFutureStub(channel, callOptions);
    }

    /**
     * <pre>
     * Asks for the right to do the work. Gets ATTEMPT_ENDED if `attempt_id`
     * already failed, was resolved, or is among the last 16 superseded.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.BeginResponse> begin(
        onceward.v1.BeginRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getBeginMethod(), getCallOptions()), request);
    }

    /**
     * <pre>
     * Stores the response for good, from any state that is not final. A lapsed
     * lease still counts until another attempt starts.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED if
     * the key is final with another state or response, and RESPONSE_TOO_LARGE past
     * 1 MiB. The attempt then stays open: send a summary with `body_omitted`.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.CompleteResponse> complete(
        onceward.v1.CompleteRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getCompleteMethod(), getCallOptions()), request);
    }

    /**
     * <pre>
     * Ends the attempt without success. Its errors are those of Complete.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.FailResponse> fail(
        onceward.v1.FailRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getFailMethod(), getCallOptions()), request);
    }

    /**
     * <pre>
     * Renews the lease of a running or lapsed attempt, and may save a checkpoint.
     * Gets LEASE_LOST unless `attempt_id` is the key's latest, ALREADY_FINISHED on
     * a final key, and ATTEMPT_ENDED after any other Fail or Resolve.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.ExtendResponse> extend(
        onceward.v1.ExtendRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getExtendMethod(), getCallOptions()), request);
    }

    /**
     * <pre>
     * Reads a key without changing it.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.LookupResponse> lookup(
        onceward.v1.LookupRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getLookupMethod(), getCallOptions()), request);
    }

    /**
     * <pre>
     * Makes up to 500 calls, of 4 MiB together, in one round trip. Each succeeds
     * or fails alone, and calls on one key apply in order.
     * </pre>
     */
    public com.google.common.util.concurrent.ListenableFuture<onceward.v1.BatchResponse> batch(
        onceward.v1.BatchRequest request) {
      return io.grpc.stub.ClientCalls.futureUnaryCall(
          getChannel().newCall(getBatchMethod(), getCallOptions()), request);
    }
  }

  private static final int METHODID_BEGIN = 0;
  private static final int METHODID_COMPLETE = 1;
  private static final int METHODID_FAIL = 2;
  private static final int METHODID_EXTEND = 3;
  private static final int METHODID_LOOKUP = 4;
  private static final int METHODID_BATCH = 5;

  private static final class MethodHandlers<Req, Resp> implements
      io.grpc.stub.ServerCalls.UnaryMethod<Req, Resp>,
      io.grpc.stub.ServerCalls.ServerStreamingMethod<Req, Resp>,
      io.grpc.stub.ServerCalls.ClientStreamingMethod<Req, Resp>,
      io.grpc.stub.ServerCalls.BidiStreamingMethod<Req, Resp> {
    private final AsyncService serviceImpl;
    private final int methodId;

    MethodHandlers(AsyncService serviceImpl, int methodId) {
      this.serviceImpl = serviceImpl;
      this.methodId = methodId;
    }

    @java.lang.Override
    @java.lang.SuppressWarnings("unchecked")
    public void invoke(Req request, io.grpc.stub.StreamObserver<Resp> responseObserver) {
      switch (methodId) {
        case METHODID_BEGIN:
          serviceImpl.begin((onceward.v1.BeginRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.BeginResponse>) responseObserver);
          break;
        case METHODID_COMPLETE:
          serviceImpl.complete((onceward.v1.CompleteRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.CompleteResponse>) responseObserver);
          break;
        case METHODID_FAIL:
          serviceImpl.fail((onceward.v1.FailRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.FailResponse>) responseObserver);
          break;
        case METHODID_EXTEND:
          serviceImpl.extend((onceward.v1.ExtendRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.ExtendResponse>) responseObserver);
          break;
        case METHODID_LOOKUP:
          serviceImpl.lookup((onceward.v1.LookupRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.LookupResponse>) responseObserver);
          break;
        case METHODID_BATCH:
          serviceImpl.batch((onceward.v1.BatchRequest) request,
              (io.grpc.stub.StreamObserver<onceward.v1.BatchResponse>) responseObserver);
          break;
        default:
          throw new AssertionError();
      }
    }

    @java.lang.Override
    @java.lang.SuppressWarnings("unchecked")
    public io.grpc.stub.StreamObserver<Req> invoke(
        io.grpc.stub.StreamObserver<Resp> responseObserver) {
      switch (methodId) {
        default:
          throw new AssertionError();
      }
    }
  }

  public static final io.grpc.ServerServiceDefinition bindService(AsyncService service) {
    return io.grpc.ServerServiceDefinition.builder(getServiceDescriptor())
        .addMethod(
          getBeginMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.BeginRequest,
              onceward.v1.BeginResponse>(
                service, METHODID_BEGIN)))
        .addMethod(
          getCompleteMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.CompleteRequest,
              onceward.v1.CompleteResponse>(
                service, METHODID_COMPLETE)))
        .addMethod(
          getFailMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.FailRequest,
              onceward.v1.FailResponse>(
                service, METHODID_FAIL)))
        .addMethod(
          getExtendMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.ExtendRequest,
              onceward.v1.ExtendResponse>(
                service, METHODID_EXTEND)))
        .addMethod(
          getLookupMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.LookupRequest,
              onceward.v1.LookupResponse>(
                service, METHODID_LOOKUP)))
        .addMethod(
          getBatchMethod(),
          io.grpc.stub.ServerCalls.asyncUnaryCall(
            new MethodHandlers<
              onceward.v1.BatchRequest,
              onceward.v1.BatchResponse>(
                service, METHODID_BATCH)))
        .build();
  }

  private static abstract class IdempotencyServiceBaseDescriptorSupplier
      implements io.grpc.protobuf.ProtoFileDescriptorSupplier, io.grpc.protobuf.ProtoServiceDescriptorSupplier {
    IdempotencyServiceBaseDescriptorSupplier() {}

    @java.lang.Override
    public com.google.protobuf.Descriptors.FileDescriptor getFileDescriptor() {
      return onceward.v1.Idempotency.getDescriptor();
    }

    @java.lang.Override
    public com.google.protobuf.Descriptors.ServiceDescriptor getServiceDescriptor() {
      return getFileDescriptor().findServiceByName("IdempotencyService");
    }
  }

  private static final class IdempotencyServiceFileDescriptorSupplier
      extends IdempotencyServiceBaseDescriptorSupplier {
    IdempotencyServiceFileDescriptorSupplier() {}
  }

  private static final class IdempotencyServiceMethodDescriptorSupplier
      extends IdempotencyServiceBaseDescriptorSupplier
      implements io.grpc.protobuf.ProtoMethodDescriptorSupplier {
    private final java.lang.String methodName;

    IdempotencyServiceMethodDescriptorSupplier(java.lang.String methodName) {
      this.methodName = methodName;
    }

    @java.lang.Override
    public com.google.protobuf.Descriptors.MethodDescriptor getMethodDescriptor() {
      return getServiceDescriptor().findMethodByName(methodName);
    }
  }

  private static volatile io.grpc.ServiceDescriptor serviceDescriptor;

  public static io.grpc.ServiceDescriptor getServiceDescriptor() {
    io.grpc.ServiceDescriptor result = serviceDescriptor;
    if (result == null) {
      synchronized (IdempotencyServiceGrpc.class) {
        result = serviceDescriptor;
        if (result == null) {
          serviceDescriptor = result = io.grpc.ServiceDescriptor.newBuilder(SERVICE_NAME)
              .setSchemaDescriptor(new IdempotencyServiceFileDescriptorSupplier())
              .addMethod(getBeginMethod())
              .addMethod(getCompleteMethod())
              .addMethod(getFailMethod())
              .addMethod(getExtendMethod())
              .addMethod(getLookupMethod())
              .addMethod(getBatchMethod())
              .build();
        }
      }
    }
    return result;
  }
}
