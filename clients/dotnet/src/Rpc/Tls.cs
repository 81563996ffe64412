using System.Net.Security;
using System.Security.Cryptography.X509Certificates;

namespace Onceward.Rpc;

internal static class Tls
{
    public static SslClientAuthenticationOptions For(Uri server, OncewardOptions options)
    {
        if (server.Scheme != Uri.UriSchemeHttps && (options.CaFile ?? options.CertificateFile) is not null)
        {
            throw new ArgumentException("CaFile and CertificateFile need a Url that starts with https://.", nameof(options));
        }

        if (options is { KeyFile: not null, CertificateFile: null })
        {
            throw new ArgumentException("KeyFile needs CertificateFile.", nameof(options));
        }

        var tls = new SslClientAuthenticationOptions();
        if (options.CaFile is not null)
        {
            tls.CertificateChainPolicy = new()
            {
                TrustMode = X509ChainTrustMode.CustomRootTrust,
                RevocationMode = X509RevocationMode.NoCheck,
            };
            tls.CertificateChainPolicy.CustomTrustStore.AddRange(Read(options.CaFile));
        }

        if (options.CertificateFile is not null)
        {
            var certificate = X509Certificate2.CreateFromPemFile(options.CertificateFile, options.KeyFile);
            tls.ClientCertificateContext = SslStreamCertificateContext.Create(certificate, Read(options.CertificateFile), offline: true);
        }

        return tls;
    }

    private static X509Certificate2Collection Read(string file)
    {
        var certificates = new X509Certificate2Collection();
        certificates.ImportFromPemFile(file);
        return certificates.Count > 0 ? certificates : throw new ArgumentException($"{file} holds no PEM certificate.");
    }
}
