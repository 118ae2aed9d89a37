import shlex

from lexp.cli.compose import composing
from lexp.spec.machine import Device
from lexp.spec.resolve import resolve

CPU = Device(kind="cpu", name="Test CPU", native_bf16=False, threads=2)


def requests(command=""):
    with composing(shlex.split(command)) as composer:
        return composer.requests(composer.jobs())


def asked(command=""):
    (request,) = requests(command)
    return request.spec


def resolved(command=""):
    return resolve(asked(command), CPU)
