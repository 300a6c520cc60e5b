// Package agent is the second process of a test, on Linux: one that listens,
// dials, sends the test pattern and runs programs when it is told to.
//
// An agent is a copy of the test binary, whose TestMain calls [Main] first.
// [Start] starts one on this machine, and talks to it over its standard streams.
// For a guest, run [CommandLine] there and call [Connect]; the commands then
// travel through a shared folder, which works even while the network is cut.
//
// Each command is a variable of type [Command], which both sides use:
//
//	p := agent.Start(t)
//	ln := agent.Listen.Call(t, p, endpoint)
//	agent.Echo.Call(t, p, ln.ID)
//
// A test package adds commands of its own with [Define].
//
// TestReleasedPeer compiles this package against each released version of the
// library. Code that needs a newer API belongs with the test that uses it.
package agent
