package gocmd

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGoTest(t *testing.T) {
	u := newUser(t, files{
		"main.go":             "package main\n\nfunc main() {}\n",
		"main_test.go":        testFile("main", ""),
		"inner/inner.go":      "package inner\n\nfunc Covered() int { return 1 }\n",
		"inner/inner_test.go": testFile("inner", "Covered()"),
		"outer/outer_test.go": testFile("outer_test", ""),
		"none/none.go":        "package none\n\nimport _ \"net\"\n",
	})
	assert.Contains(t, u.onShm(3, u.tool("test", "./...", "-v")), "example.com/app/none\t[no test files]")
	assert.Equal(t, 3, strings.Count(u.tool("test", "./...", "-v"), "(cached)"))
	assert.NotContains(t, u.run("go", "test", "./outer", "-v"), "sdp:", "a plain test has results of its own")

	assert.Contains(t, u.onShm(1, u.in("inner").tool("test", "-cover")), "coverage: 100.0%")
	u.onShm(1, u.tool("test", "-v", "outer/outer_test.go"))
	u.tool("test", "-c", "./outer")
	u.built("outer.test")
}

func TestGoTestFailsAsGoDoes(t *testing.T) {
	u := newUser(t, files{
		"fails/a_test.go":  testFile("fails", `t.Fatal("as planned")`),
		"vetted/a_test.go": testFile("vetted", `t.Logf("%d", "text")`),
	})
	got := u.tryTool("test", "./fails")
	assert.Equal(t, 1, got.status)
	assert.Contains(t, u.onShm(1, got.output), "as planned")
	got = u.tryTool("test", "./vetted")
	assert.Equal(t, 1, got.status)
	assert.Contains(t, got.output, "Logf format %d has arg")
}

func TestStandardLibrary(t *testing.T) {
	u := newUser(t, nil)
	u.onShm(1, u.tool("test", "-v", "-count=1", "-run=^TestSendMail$", "net/sm..."))
	u.in(goroot+"/src/net/smtp").refused("can't work inside GOROOT", "test")
}

// The library imports package net, so it must be compiled again for that package's tests.
func TestPackageNet(t *testing.T) {
	long(t)
	u := newUser(t, nil)
	u.onShm(1, u.tool("test", "-v", "-count=1", "-run=^TestTCPConnSpecificMethods$", "net"))
}

func TestToolWithinTheTool(t *testing.T) {
	u := newUser(t, files{
		"inner/main.go": program(""),
		"main.go": program(fmt.Sprintf(`for _, args := range [][]string{{%q, "go", "run", "./inner"}, {"go", "run", "./inner"}} {
			output, err := exec.Command(args[0], args[1:]...).CombinedOutput()
			println(string(output), err == nil)
		}`, sdpctl), "os/exec"),
	})
	assert.Equal(t, 2, strings.Count(u.onShm(2, u.tool("run", ".")), " true\n"))
}
