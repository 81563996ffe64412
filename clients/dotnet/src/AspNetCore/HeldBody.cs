using Onceward.Rpc;

namespace Onceward.AspNetCore;

/// <summary>Keeps a response's body in memory. One that grows too large to store streams on to the caller.</summary>
internal sealed class HeldBody(Stream wire, Func<Task> onStart) : Stream
{
    private MemoryStream? _held = new();
    private long _length;

    /// <summary>Null once the body has outgrown the store.</summary>
    public ReadOnlyMemory<byte>? Held => _held?.GetBuffer().AsMemory(0, (int)_length);

    public override bool CanRead => false;

    public override bool CanSeek => false;

    public override bool CanWrite => true;

    public override long Length => _length;

    public override long Position { get => _length; set => throw new NotSupportedException(); }

    public override async ValueTask WriteAsync(ReadOnlyMemory<byte> buffer, CancellationToken cancellationToken = default)
    {
        await onStart();
        if (_held is not null && _length + buffer.Length > Limits.ResponseBytes)
        {
            var held = Held!.Value;
            _held = null;
            await wire.WriteAsync(held, cancellationToken);
        }

        _length += buffer.Length;
        await (_held ?? wire).WriteAsync(buffer, cancellationToken);
    }

    public override async Task FlushAsync(CancellationToken cancellationToken)
    {
        await onStart();
        await (_held ?? wire).FlushAsync(cancellationToken);
    }

    public override Task WriteAsync(byte[] buffer, int offset, int count, CancellationToken cancellationToken) =>
        WriteAsync(buffer.AsMemory(offset, count), cancellationToken).AsTask();

    public override void Write(byte[] buffer, int offset, int count) => WriteAsync(buffer, offset, count).GetAwaiter().GetResult();

    public override void Flush() => FlushAsync().GetAwaiter().GetResult();

    public override int Read(byte[] buffer, int offset, int count) => throw new NotSupportedException();

    public override long Seek(long offset, SeekOrigin origin) => throw new NotSupportedException();

    public override void SetLength(long value) => throw new NotSupportedException();
}
