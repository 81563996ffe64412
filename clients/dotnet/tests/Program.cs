// Runs each public method of the classes named *Tests, or those whose names hold the argument.
// Test frameworks come from NuGet, which this project builds without.
using System.Reflection;
using Onceward.Tests;

var tests = typeof(Server).Assembly.GetTypes()
    .Where(type => type.Name.EndsWith("Tests", StringComparison.Ordinal))
    .SelectMany(type => type.GetMethods(BindingFlags.Public | BindingFlags.Static))
    .Where(test => args.All(test.Name.Contains))
    .ToList();
var failed = 0;
using var server = await Server.StartAsync();
foreach (var test in tests)
{
    try
    {
        await ((Task)test.Invoke(null, test.GetParameters().Length == 0 ? [] : [server])!).WaitAsync(Check.Patience * 2);
    }
    catch (Exception error)
    {
        failed++;
        Console.WriteLine($"FAILED {test.Name}: {error}");
    }
}

Console.WriteLine($"{tests.Count - failed} passed, {failed} failed");
return failed == 0 && tests.Count > 0 ? 0 : 1;
