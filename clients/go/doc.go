// Package onceward keeps a retried request from doing its work twice.
//
// [Run] guards a function and [RunMany] a batch of them. [Client.Middleware]
// guards net/http handlers and [Client.UnaryServerInterceptor] gRPC methods.
// [Client.RPC] and [Client.Admin] are the service's raw calls.
package onceward
