using System.Net;
using System.Security.Cryptography;
using System.Security.Cryptography.X509Certificates;
using Onceward.Rpc;

namespace Onceward.Tests;

internal static class TlsTests
{
    public static async Task BothSidesCheckTheOthersCertificate()
    {
        var folder = Directory.CreateTempSubdirectory("onceward-tls-");
        string PathOf(string name) => Path.Join(folder.FullName, name);
        using var authority = Issue(PathOf("ca"), null);
        Issue(PathOf("stranger"), null).Dispose();
        Issue(PathOf("server"), authority).Dispose();
        Issue(PathOf("client"), authority).Dispose();
        using var server = await Server.StartAsync(
            $"--tls-cert={PathOf("server.pem")}", $"--tls-key={PathOf("server.key")}", $"--tls-client-ca={PathOf("ca.pem")}", "--insecure-no-auth");

        // With two addresses, later calls go to an address by number and must still be checked against the name.
        async Task CallAsync(string host, string? ca, string? identity)
        {
            var options = Server.Options($"https://{host}:{new Uri(server.Url).Port}");
            options.CaFile = ca is null ? null : PathOf($"{ca}.pem");
            (options.CertificateFile, options.KeyFile) = identity is null ? (null, null) : (PathOf($"{identity}.pem"), PathOf($"{identity}.key"));
            using var transport = new Transport(options, (_, _) => Task.FromResult(new[] { IPAddress.Loopback, IPAddress.Loopback }));
            var rpc = new RpcClient(transport, "tests");
            await rpc.BeginAsync(new(new KeyId("tls", "k")));
            Check.Equal(KeyState.Running, (await rpc.LookupAsync(new(new KeyId("tls", "k")))).Record!.State);
        }

        await CallAsync("server.test", "ca", "client");
        await Check.Throws<UnavailableException>(() => CallAsync("other.test", "ca", "client"));
        await Check.Throws<UnavailableException>(() => CallAsync("server.test", "stranger", "client"));
        await Check.Throws<UnavailableException>(() => CallAsync("server.test", null, "client"));
        await Check.Throws<UnavailableException>(() => CallAsync("server.test", "ca", null));
        folder.Delete(recursive: true);
    }

    private static X509Certificate2 Issue(string path, X509Certificate2? issuer)
    {
        var name = $"{Path.GetFileName(path)}.test";
        using var key = ECDsa.Create(ECCurve.NamedCurves.nistP256);
        var request = new CertificateRequest($"CN={name}", key, HashAlgorithmName.SHA256);
        var names = new SubjectAlternativeNameBuilder();
        names.AddDnsName(name);
        request.CertificateExtensions.Add(names.Build());
        request.CertificateExtensions.Add(new X509BasicConstraintsExtension(issuer is null, false, 0, true));
        var now = DateTimeOffset.UtcNow;
        var certificate = issuer is null
            ? request.CreateSelfSigned(now.AddDays(-2), now.AddDays(2))
            : request.Create(issuer, now.AddDays(-1), now.AddDays(1), RandomNumberGenerator.GetBytes(8));
        File.WriteAllText($"{path}.pem", certificate.ExportCertificatePem());
        File.WriteAllText($"{path}.key", key.ExportPkcs8PrivateKeyPem());
        return certificate;
    }
}
